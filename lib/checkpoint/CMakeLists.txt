keel_library(checkpoint
  SOURCES checkpoint.cpp checkpoint_folder.cpp export.cpp hf_config.cpp hf_tensors.cpp json_file.cpp safetensors.cpp
          state_source.cpp stored.cpp
  PUBLIC keel_optim
  PRIVATE nlohmann_json::nlohmann_json)
