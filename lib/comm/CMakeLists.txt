keel_library(comm SOURCES communicator.cpp mesh.cpp PUBLIC keel_backend)
