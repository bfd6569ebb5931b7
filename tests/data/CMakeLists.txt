keel_test(data SOURCES dataset_test.cpp order_test.cpp LIBRARIES keel_data rapidcheck)
