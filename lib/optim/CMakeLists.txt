keel_library(optim SOURCES optimizer.cpp schedule.cpp PUBLIC keel_model)
