kiln_test(ir_test kiln_core)
target_compile_definitions(ir_test PRIVATE "KILN_DOCS=\"${PROJECT_SOURCE_DIR}/docs\"")
