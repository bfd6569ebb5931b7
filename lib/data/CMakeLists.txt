keel_library(data
  SOURCES dataset.cpp loader.cpp token_file.cpp token_stream.cpp
  PUBLIC keel_core keel_recipe)
