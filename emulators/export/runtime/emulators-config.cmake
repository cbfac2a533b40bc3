# What find_package(emulators) reads. The components are c, c_shared, fortran and fortran_shared.
foreach(_emulators_language c fortran)
  if(NOT TARGET emulators::${_emulators_language})
    include("${CMAKE_CURRENT_LIST_DIR}/emulators-${_emulators_language}.cmake" OPTIONAL)
  endif()
endforeach()

foreach(_emulators_component IN LISTS emulators_FIND_COMPONENTS)
  if(TARGET emulators::${_emulators_component})
    set(emulators_${_emulators_component}_FOUND TRUE)
  elseif(emulators_FIND_REQUIRED_${_emulators_component})
    set(emulators_FOUND FALSE)
    string(CONCAT emulators_NOT_FOUND_MESSAGE "There is no emulators::${_emulators_component}. The components are c, "
      "c_shared, fortran and fortran_shared. "
      "The Fortran ones are built where there is a compiler, and the shared ones with EMULATORS_SHARED=ON.")
  endif()
endforeach()
