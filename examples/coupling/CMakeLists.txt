cmake_minimum_required(VERSION 3.16)
project(coupling C CXX Fortran)

set(EXPORT "" CACHE PATH "The folder that `emulators export format=native` wrote")
if(NOT EXISTS "${EXPORT}/emulators.h")
  message(FATAL_ERROR "Give -DEXPORT=FOLDER, the folder that `emulators export format=native` wrote.")
endif()
option(EMULATORS_SHARED "The Java example loads a shared library" ON)
add_subdirectory("${EXPORT}" emulators)

add_library(forests STATIC forests.f90)
target_link_libraries(forests PUBLIC emulators::fortran)

find_package(OpenMP REQUIRED COMPONENTS Fortran)
add_executable(time_loop time_loop.f90)
target_link_libraries(time_loop PRIVATE forests OpenMP::OpenMP_Fortran)

add_executable(four_d_var four_d_var.f90)
target_link_libraries(four_d_var PRIVATE forests)

add_executable(host host.cpp)
target_compile_features(host PRIVATE cxx_std_17)
target_link_libraries(host PRIVATE emulators::c)
