"""An emulator as files for Fortran, C, C++, Java and R hosts."""
