#include "textflag.h"

// func prefetchLines(first *byte, count uint64)
TEXT ·prefetchLines(SB), NOSPLIT, $0-16
	MOVD first+0(FP), R0
	MOVD count+8(FP), R1

next:
	PRFM (R0), PLDL1KEEP
	ADD  $64, R0
	SUBS $1, R1
	BNE  next
	RET
