// The installed command. It holds none of the engine, so that a package has that only once.

#include "c/lanner.h"

int main(int argc, char** argv) { return lanner_main(argc, argv); }
