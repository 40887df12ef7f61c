from bngraph.cli import main

main()
