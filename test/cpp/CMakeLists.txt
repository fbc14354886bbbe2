find_package(GTest REQUIRED)

add_executable(car_tests allreduce_test.cpp batches_test.cpp codec_test.cpp experts_test.cpp
                         failure_test.cpp format_test.cpp fusion_test.cpp linear_test.cpp
                         lossless_test.cpp norm_test.cpp planner_test.cpp race_test.cpp rank.cpp
                         setup_test.cpp skinny_tiling_test.cpp suspend_test.cpp tables_test.cpp
                         topology_test.cpp workload.cpp)
target_include_directories(car_tests PRIVATE ${PROJECT_SOURCE_DIR}/src
                                             ${PROJECT_SOURCE_DIR}/docs/examples)
target_compile_definitions(car_tests PRIVATE CAR_HAS_CUDA=$<BOOL:${CAR_HAS_CUDA}>)
target_link_libraries(car_tests PRIVATE car GTest::gtest_main)
if(CAR_HAS_CUDA)
  target_sources(car_tests PRIVATE coop_allreduce.cu device_test.cpp fallback_test.cpp graph_test.cpp
                                   mock_nccl.cpp nccl_link_test.cpp
                                   ${PROJECT_SOURCE_DIR}/docs/examples/add_allreduce.cu)
endif()
add_test(NAME car_tests COMMAND car_tests)

# For the linter. ./run test builds it against the installed package.
add_executable(car_example EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/docs/examples/allreduce.cpp)
target_link_libraries(car_example PRIVATE car)
