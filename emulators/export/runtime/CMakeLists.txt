# In the host's own CMakeLists.txt:
#   add_subdirectory(path/to/this/folder emulators)     # or, after `cmake --install`, find_package(emulators)
#   target_link_libraries(host PRIVATE emulators::c)    # or emulators::fortran
cmake_minimum_required(VERSION 3.16)
# The version is the latest format of weights that this runtime reads.
project(emulators_runtime VERSION 2 LANGUAGES C)
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

string(COMPARE EQUAL "${CMAKE_SOURCE_DIR}" "${CMAKE_CURRENT_SOURCE_DIR}" alone)
option(EMULATORS_SHARED "Build shared libraries as well as static ones" ${alone})
option(EMULATORS_INSTALL "Install the runtime, as a host that exports its own targets needs" ON)
set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/emulators")
set(module_folder "${CMAKE_INSTALL_INCLUDEDIR}/emulators")

# A host gets the Fortran module if it has enabled Fortran. Built alone, this folder looks for a compiler.
if(alone)
  include(CheckLanguage)
  check_language(Fortran)
  if(CMAKE_Fortran_COMPILER)
    enable_language(Fortran)
  endif()
endif()

# Gives the static library the name emulators::LANGUAGE, makes emulators::LANGUAGE_shared of the same objects, and
# installs both. The other arguments are what the shared one links.
function(emulators_offer static language)
  add_library(emulators::${language} ALIAS ${static})
  set_target_properties(${static} PROPERTIES EXPORT_NAME ${language} POSITION_INDEPENDENT_CODE ON
    EMULATORS_FORMAT ${PROJECT_VERSION} EXPORT_PROPERTIES EMULATORS_FORMAT)
  set(targets ${static})
  if(EMULATORS_SHARED)
    add_library(${static}_shared SHARED $<TARGET_OBJECTS:${static}>)
    add_library(emulators::${language}_shared ALIAS ${static}_shared)
    add_dependencies(${static}_shared ${static})
    get_target_property(includes ${static} INTERFACE_INCLUDE_DIRECTORIES)
    target_include_directories(${static}_shared INTERFACE ${includes})
    target_link_libraries(${static}_shared PUBLIC ${ARGN})
    set_target_properties(${static}_shared PROPERTIES EXPORT_NAME ${language}_shared OUTPUT_NAME ${static} SOVERSION 1)
    set_property(TARGET ${static}_shared APPEND PROPERTY
      INSTALL_RPATH "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>")
    list(APPEND targets ${static}_shared)
  endif()
  export(TARGETS ${targets} NAMESPACE emulators:: FILE emulators-${language}.cmake)
  if(EMULATORS_INSTALL)
    install(TARGETS ${targets} EXPORT emulators-${language})
    install(EXPORT emulators-${language} NAMESPACE emulators:: DESTINATION "${package_folder}")
  endif()
endfunction()

# Its paths start from its own folder, so it holds for `cmake --install --prefix`, and when the prefix is moved.
function(emulators_pkg_config name includes requires libraries)
  file(RELATIVE_PATH includes "${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig" "${includes}")
  configure_file(emulators.pc.in ${name}.pc @ONLY)
  install(FILES "${CMAKE_CURRENT_BINARY_DIR}/${name}.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")
endfunction()

# One runtime serves all of a host's emulators, so a second export adds only what the first did not.
if(TARGET emulators::c)
  get_target_property(format emulators::c EMULATORS_FORMAT)
  if(NOT format GREATER_EQUAL PROJECT_VERSION)
    message(FATAL_ERROR "This host already has an older emulators runtime, which cannot read the weights in "
      "${CMAKE_CURRENT_SOURCE_DIR}. Add this folder in place of that one: its runtime reads the older weights too.")
  endif()
else()
  add_library(emulators STATIC
    emulators_budgets.c emulators_kernels.c emulators_lags.c emulators_load.c emulators_models.c emulators_outputs.c
    emulators_parse.c emulators_predict.c emulators_query.c emulators_r.c emulators_wrappers.c)
  set_target_properties(emulators PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
  target_include_directories(emulators PUBLIC
    "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>" "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
  target_link_libraries(emulators PUBLIC $<$<BOOL:${UNIX}>:m>)

  # These follow the host's flags, so they hold in its debug and fast-math builds too. There is no -march: the runtime
  # asks each CPU for its vectors when the weights are loaded.
  target_compile_options(emulators PRIVATE -O3)
  if(CMAKE_C_COMPILER_ID MATCHES "GNU|Clang|IntelLLVM")
    target_compile_options(emulators PRIVATE -fno-fast-math -ffp-contract=fast -fno-math-errno -fno-trapping-math)
  elseif(CMAKE_C_COMPILER_ID STREQUAL "Intel")
    target_compile_options(emulators PRIVATE "SHELL:-fp-model precise")
  endif()

  emulators_offer(emulators c $<$<BOOL:${UNIX}>:m>)
  if(EMULATORS_INSTALL)
    write_basic_package_version_file(emulators-config-version.cmake COMPATIBILITY AnyNewerVersion)
    install(FILES emulators-config.cmake "${CMAKE_CURRENT_BINARY_DIR}/emulators-config-version.cmake"
      DESTINATION "${package_folder}")
    install(FILES emulators.h TYPE INCLUDE)
    install(FILES emulators.f90 Emulator.java emulators.R DESTINATION "${CMAKE_INSTALL_DATADIR}/emulators")
    emulators_pkg_config(emulators "${CMAKE_INSTALL_FULL_INCLUDEDIR}" "" "-lemulators -lm")
  endif()
endif()

if(CMAKE_Fortran_COMPILER_LOADED AND NOT TARGET emulators::fortran)
  add_library(emulators_fortran STATIC emulators.f90)
  set_target_properties(emulators_fortran PROPERTIES Fortran_MODULE_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/modules")
  target_include_directories(emulators_fortran PUBLIC
    "$<BUILD_INTERFACE:${CMAKE_CURRENT_BINARY_DIR}/modules>" "$<INSTALL_INTERFACE:${module_folder}>")
  target_link_libraries(emulators_fortran PUBLIC emulators::c)
  emulators_offer(emulators_fortran fortran emulators::c_shared)
  if(EMULATORS_INSTALL)
    # It has a folder of its own, as pkg-config drops -I/usr/include and Fortran compilers do not look there.
    install(DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/modules/" DESTINATION "${module_folder}")
    emulators_pkg_config(emulators-fortran "${CMAKE_INSTALL_FULL_INCLUDEDIR}/emulators" emulators -lemulators_fortran)
  endif()
endif()
