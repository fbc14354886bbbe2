# A source is built only with CUDA if it is a .cu file, or if its name matches `needs_cuda`.
set(needs_cuda "(\\.cu|/(gpu|cuda|nccl|blas)_[a-z0-9_]+\\.cpp|(watchdog|mailbox|stream_order)\\.cpp)$")
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cpp *.cu)
if(CAR_HAS_CUDA)
  list(REMOVE_ITEM sources communicator/no_cuda.cpp)
else()
  list(FILTER sources EXCLUDE REGEX ${needs_cuda})
endif()
add_library(car STATIC ${sources})
add_library(car::car ALIAS car)

find_package(Threads REQUIRED)
target_include_directories(car PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                      $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}> PRIVATE .)
target_compile_features(car PUBLIC cxx_std_20)
target_compile_definitions(car PRIVATE CAR_HAS_CUDA=$<BOOL:${CAR_HAS_CUDA}>)
target_link_libraries(car PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
# This option lets the compiler vectorize loops that choose between floating results.
list(FILTER sources INCLUDE REGEX "/cpu_[a-z]+\\.cpp$")
set_source_files_properties(${sources} PROPERTIES COMPILE_OPTIONS -fno-trapping-math)

if(CAR_HAS_CUDA)
  target_link_libraries(car PUBLIC CUDA::cudart_static)
  if(CAR_TESTS)
    # nvcc keeps each file's PTX for test_ptx.py, so no two .cu files may have the same name.
    file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/ptx)
    target_compile_options(car PRIVATE
                           "$<$<COMPILE_LANGUAGE:CUDA>:--keep;--keep-dir=${PROJECT_BINARY_DIR}/ptx>")
  endif()
endif()
