add_library(car STATIC
  format/complaint.cpp
  format/layout.cpp
  format/names.cpp
  plan/costs.cpp
  plan/hosts.cpp
  plan/kernels.cpp
  plan/moves.cpp
  plan/planner.cpp
  plan/signature.cpp
  plan/tiles.cpp
  link/background.cpp
  link/bootstrap.cpp
  link/failure.cpp
  link/file_store.cpp
  link/heap.cpp
  link/log.cpp
  link/memory.cpp
  link/mesh.cpp
  link/posix.cpp
  link/roster.cpp
  link/trail.cpp
  link/wait.cpp
  compute/cpu_codec.cpp
  compute/cpu_compute.cpp
  compute/cpu_norm.cpp
  compute/cpu_rows.cpp
  compute/cpu_tables.cpp
  exchange/shm_channels.cpp
  exchange/shm_desks.cpp
  exchange/shm_exchange.cpp
  collective/chunks.cpp
  collective/cpu_lookups.cpp
  collective/lookups.cpp
  collective/rearrangement.cpp
  collective/sparse_allreduce.cpp
  collective/staged_allreduce.cpp
  collective/steps.cpp
  communicator/agreement.cpp
  communicator/arguments.cpp
  communicator/codec.cpp
  communicator/communicator.cpp
  communicator/cpu_engine.cpp
  communicator/linear_arguments.cpp
  communicator/move_arguments.cpp
  communicator/norm_arguments.cpp
  communicator/table_arguments.cpp
  communicator/tuning.cpp)
add_library(car::car ALIAS car)

find_package(Threads REQUIRED)
target_include_directories(car PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                      $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}> PRIVATE .)
target_compile_features(car PUBLIC cxx_std_20)
target_link_libraries(car PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
# Lets the compiler vectorize loops that choose between floating results.
set_source_files_properties(compute/cpu_codec.cpp compute/cpu_compute.cpp compute/cpu_norm.cpp
                            compute/cpu_rows.cpp compute/cpu_tables.cpp
                            PROPERTIES COMPILE_OPTIONS -fno-trapping-math)

if(CAR_HAS_CUDA)
  target_sources(car PRIVATE
    link/blas_api.cpp
    link/cuda_api.cpp
    link/cuda_memory.cpp
    link/gpu_identity.cpp
    link/nccl_api.cpp
    link/nccl_link.cpp
    link/watchdog.cpp
    compute/cuda_codec.cu
    compute/cuda_compute.cu
    compute/cuda_gemm.cpp
    compute/cuda_groups.cu
    compute/cuda_norm.cu
    compute/cuda_rows.cu
    compute/flat_norm.cpp
    compute/table_tasks.cpp
    exchange/control_kernels.cu
    exchange/mailbox.cpp
    exchange/message_kernels.cu
    exchange/nccl_exchange.cpp
    exchange/peer_exchange.cu
    collective/bag_kernels.cu
    collective/embedding_kernels.cu
    collective/gpu_lookups.cpp
    collective/nccl_allreduce.cpp
    collective/parcels.cpp
    fused/flagged_embedding.cu
    fused/lookups.cpp
    fused/norms.cu
    fused/pull_one_shot.cu
    fused/pull_two_shot.cu
    fused/push_embedding.cu
    fused/push_moves.cu
    fused/pushes.cu
    fused/streamed_bags.cu
    fused/streamed_moves.cu
    fused/streamed_two_shot.cu
    communicator/cuda_engine.cpp
    communicator/gpu_call.cpp
    communicator/gpu_hierarchy.cpp
    communicator/gpu_linear.cpp
    communicator/gpu_messages.cpp
    communicator/gpu_moves.cpp
    communicator/gpu_norm.cpp
    communicator/gpu_site.cpp
    communicator/side_stream.cpp
    communicator/stream_order.cpp)
  target_link_libraries(car PUBLIC CUDA::cudart_static)
  if(CAR_TESTS)
    # Keeps the PTX for test_ptx.py.
    file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/ptx)
    target_compile_options(car PRIVATE
                           "$<$<COMPILE_LANGUAGE:CUDA>:--keep;--keep-dir=${PROJECT_BINARY_DIR}/ptx>")
  endif()
else()
  target_sources(car PRIVATE communicator/no_cuda.cpp)
endif()
