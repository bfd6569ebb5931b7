keel_library(cuda SOURCES absent.cpp PUBLIC keel_backend)
