keel_library(backend SOURCES device.cpp cuda/scratch.cpp PUBLIC keel_core)
add_subdirectory(cuda)
