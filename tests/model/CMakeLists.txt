keel_test(model SOURCES model_test.cpp LIBRARIES keel_model)
