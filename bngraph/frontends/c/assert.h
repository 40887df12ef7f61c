/* Takes the place of the system's while a file is parsed, so that an assertion stays a call. */
#undef assert
#ifdef NDEBUG
#define assert(condition) ((void)0)
#else
#define assert(condition) bngraph_assert(condition)
#endif
