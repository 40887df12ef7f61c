"""The one call path, from arrays to a prepared runner, which every binding shares."""
