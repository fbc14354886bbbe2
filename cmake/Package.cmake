# What find_package(car) finds: the component "cpp". The wheel takes only "python".

include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/car)
configure_file(${CMAKE_CURRENT_LIST_DIR}/carConfig.cmake.in carConfig.cmake @ONLY)
write_basic_package_version_file(carConfigVersion.cmake COMPATIBILITY AnyNewerVersion)

install(TARGETS car EXPORT carTargets ARCHIVE COMPONENT cpp)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/car TYPE INCLUDE COMPONENT cpp)
install(EXPORT carTargets NAMESPACE car:: DESTINATION ${package_dir} COMPONENT cpp)
install(FILES ${PROJECT_BINARY_DIR}/carConfig.cmake ${PROJECT_BINARY_DIR}/carConfigVersion.cmake
        DESTINATION ${package_dir} COMPONENT cpp)
