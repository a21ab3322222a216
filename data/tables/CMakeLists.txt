# lockstep-tables reads tables for the other programs. It is a process of its own,
# so that a damaged file cannot crash them, and they need not load Arrow.
file(GLOB arrow_libraries ${LOCKSTEP_ARROW_WHEELS}/pyarrow/libarrow.so.*
     ${LOCKSTEP_ARROW_WHEELS}/pyarrow/libparquet.so.*)
file(GLOB arrow_licences ${LOCKSTEP_ARROW_WHEELS}/pyarrow-*.dist-info/licenses/*.txt)
if(NOT arrow_libraries)
  message(FATAL_ERROR
          "Apache Arrow's libraries are not in ${LOCKSTEP_ARROW_WHEELS}. Run scripts/install-arrow.sh.")
endif()

add_executable(lockstep-tables arrow_table.cc cell_json.cc csv_header.cc csv_table.cc main.cc
               memory_limits.cc parquet_table.cc row_size.cc)
target_include_directories(lockstep-tables SYSTEM PRIVATE ${LOCKSTEP_ARROW_WHEELS}/pyarrow/include)
target_link_libraries(lockstep-tables PRIVATE lockstep_records ${arrow_libraries})
set_target_properties(lockstep-tables PROPERTIES INSTALL_RPATH $ORIGIN/../lib/lockstep UNITY_BUILD ON)
install(TARGETS lockstep-tables)
install(FILES ${arrow_libraries} DESTINATION lib/lockstep)
install(FILES ${arrow_licences} DESTINATION ${CMAKE_INSTALL_DATADIR}/doc/lockstep/apache-arrow)
