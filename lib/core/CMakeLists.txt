keel_library(core
  SOURCES activity.cpp arena.cpp file.cpp host.cpp log.cpp tensor.cpp units.cpp
  PUBLIC fmt::fmt Threads::Threads
  PRIVATE spdlog::spdlog)
