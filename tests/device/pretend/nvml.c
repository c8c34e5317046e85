// All that UCX's CUDA transport needs of NVIDIA's management library in order to load.

const char *nvmlErrorString(int error) { return "the pretend driver has no management library"; }
