cmake_minimum_required(VERSION 3.25)
project(scheduler LANGUAGES CXX)

find_package(kvferry REQUIRED)
add_executable(scheduler main.cpp)
target_link_libraries(scheduler PRIVATE kvferry::kvferry)
