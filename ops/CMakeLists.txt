# Only torch's headers and libtorch_cpu, through the stable ABI: one build serves later releases.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_dir OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed ERROR_QUIET)
if(failed OR NOT EXISTS ${torch_dir}/include/torch/csrc/stable/c/shim.h)
  message(FATAL_ERROR "car: ${Python_EXECUTABLE} needs torch 2.11 or later to build the operators")
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(mylib_ops MODULE ${sources})
target_include_directories(mylib_ops SYSTEM PRIVATE ${torch_dir}/include)
target_compile_definitions(mylib_ops PRIVATE TORCH_TARGET_VERSION=0x020b000000000000ULL
                                             CAR_HAS_CUDA=$<BOOL:${CAR_HAS_CUDA}>)
target_link_libraries(mylib_ops PRIVATE car ${torch_dir}/lib/libtorch_cpu.so)
target_link_options(mylib_ops PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
# No path to the building torch: the one that is imported has loaded the library.
set_target_properties(mylib_ops PROPERTIES SKIP_BUILD_RPATH ON)
install(TARGETS mylib_ops LIBRARY DESTINATION mylib COMPONENT python)
