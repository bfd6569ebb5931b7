keel_library(recipe
  SOURCES checks.cpp key_lookup.cpp keys.cpp layers.cpp problems.cpp recipe.cpp saved.cpp source_files.cpp
          source_type.cpp types.cpp yaml.cpp
  PUBLIC keel_core
  PRIVATE yaml-cpp::yaml-cpp)
# A recipe is loaded once: optimising the table's many closures would only cost build time.
set_source_files_properties(keys.cpp PROPERTIES COMPILE_OPTIONS -O0)

# An executable in PREFIX/bin finds the shipped recipes in PREFIX/share/keel/configs, so no path is compiled in.
function(keel_link_configs prefix)
  file(MAKE_DIRECTORY ${prefix}/share/keel)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/configs ${prefix}/share/keel/configs SYMBOLIC)
endfunction()
keel_link_configs(${PROJECT_BINARY_DIR})
