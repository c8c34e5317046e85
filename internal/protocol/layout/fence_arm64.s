#include "textflag.h"

// DMB OSH: the outer shareable domain includes network cards.
TEXT ·Fence(SB), NOSPLIT|NOFRAME, $0-0
	DMB $0x3
	RET
