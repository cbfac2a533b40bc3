"""An emulator as files for Fortran, C, C++ and Java hosts."""
