cmake_minimum_required(VERSION 3.16)
project(coupling C CXX Fortran)

set(EXPORT "" CACHE PATH "The folder that `emulators export format=native` wrote")
if(NOT EXISTS "${EXPORT}/emulators.h")
  message(FATAL_ERROR "Give -DEXPORT=FOLDER, the folder that `emulators export format=native` wrote.")
endif()
add_subdirectory("${EXPORT}" emulators)

find_package(OpenMP REQUIRED COMPONENTS Fortran)
add_executable(time_loop time_loop.f90)
target_link_libraries(time_loop PRIVATE emulators::fortran OpenMP::OpenMP_Fortran)

foreach(program host land_use)
  add_executable(${program} ${program}.cpp)
  target_compile_features(${program} PRIVATE cxx_std_17)
  target_link_libraries(${program} PRIVATE emulators::c)
endforeach()
