keel_library(comm
  SOURCES communicator.cpp diagnosis.cpp hub.cpp launch.cpp link.cpp machine.cpp mesh.cpp network.cpp rendezvous.cpp
          watchdog.cpp world.cpp
  PUBLIC keel_backend)

if(TARGET Gloo::gloo)
  target_sources(keel_comm PRIVATE gloo.cpp ring.cpp)
  target_link_libraries(keel_comm PRIVATE Gloo::gloo)
  set_source_files_properties(ring.cpp PROPERTIES COMPILE_OPTIONS "-fopenmp-simd;-fno-trapping-math")
else()
  target_sources(keel_comm PRIVATE no_gloo.cpp)
endif()
