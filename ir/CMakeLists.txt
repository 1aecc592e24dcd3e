kiln_layer(kiln_ir)
