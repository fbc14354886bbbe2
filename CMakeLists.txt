cmake_minimum_required(VERSION 3.25)
project(car LANGUAGES CXX)

set(CAR_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO to do so if nvcc is found")
option(CAR_TORCH "Build the torch operators" ${SKBUILD})
option(CAR_TESTS "Build the C++ tests" OFF)
option(CAR_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${CAR_WERROR})

# No fused multiply-add, on either side: the CPU and the GPU give the same bits.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-ffp-contract=off>"
                    "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false>")

include(cmake/Cuda.cmake)
add_subdirectory(src)
if(CAR_TORCH)
  add_subdirectory(ops)
endif()
if(CAR_TESTS)
  enable_testing()
  add_subdirectory(test/cpp)
endif()
