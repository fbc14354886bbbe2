cmake_minimum_required(VERSION 3.25)
project(example LANGUAGES CXX)

find_package(car 0.1 REQUIRED)
add_executable(allreduce allreduce.cpp)
target_link_libraries(allreduce PRIVATE car::car)
