// The mock NVRTC only checks that this library loads.
extern "C" const int mock_nvrtc_builtins = 0;
