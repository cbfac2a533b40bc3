# In the host's own CMakeLists.txt:
#   add_subdirectory(path/to/this/folder emulators)
#   target_link_libraries(host PRIVATE emulators::c)    # or emulators::fortran
cmake_minimum_required(VERSION 3.16)
project(emulators_runtime C)

add_library(emulators STATIC
  emulators_budgets.c emulators_kernels.c emulators_lags.c emulators_load.c emulators_models.c emulators_outputs.c
  emulators_parse.c emulators_predict.c emulators_query.c emulators_wrappers.c)
add_library(emulators::c ALIAS emulators)
set_target_properties(emulators PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF POSITION_INDEPENDENT_CODE ON)
target_include_directories(emulators PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(emulators PUBLIC $<$<BOOL:${UNIX}>:m>)

# These follow the host's flags, so they hold in its debug and fast-math builds too. There is no -march: the runtime
# asks each CPU for its vectors when the weights are loaded.
target_compile_options(emulators PRIVATE -O3)
if(CMAKE_C_COMPILER_ID MATCHES "GNU|Clang|IntelLLVM")
  target_compile_options(emulators PRIVATE -fno-fast-math -ffp-contract=fast -fno-math-errno -fno-trapping-math)
elseif(CMAKE_C_COMPILER_ID STREQUAL "Intel")
  target_compile_options(emulators PRIVATE "SHELL:-fp-model precise")
endif()

# A host gets the Fortran module if it has enabled Fortran. Built alone, this folder looks for a compiler.
if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  include(CheckLanguage)
  check_language(Fortran)
  if(CMAKE_Fortran_COMPILER)
    enable_language(Fortran)
  endif()
endif()
if(CMAKE_Fortran_COMPILER_LOADED)
  add_library(emulators_fortran STATIC emulators.f90)
  add_library(emulators::fortran ALIAS emulators_fortran)
  set_target_properties(emulators_fortran PROPERTIES
    Fortran_MODULE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/modules POSITION_INDEPENDENT_CODE ON)
  target_include_directories(emulators_fortran PUBLIC ${CMAKE_CURRENT_BINARY_DIR}/modules)
  target_link_libraries(emulators_fortran PUBLIC emulators)
endif()
