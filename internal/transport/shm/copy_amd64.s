#include "textflag.h"

// func copyFourStreams(dst, src *byte, stream int)
TEXT ·copyFourStreams(SB), NOSPLIT, $0-24
	MOVQ dst+0(FP), DI
	MOVQ src+8(FP), SI
	MOVQ stream+16(FP), AX
	LEAQ (AX)(AX*2), BX // the offset of the fourth stream
	LEAQ (SI)(AX*1), CX // the end of the first

line:
	VMOVDQU (SI), Y0
	VMOVDQU 32(SI), Y1
	VMOVDQU (SI)(AX*1), Y2
	VMOVDQU 32(SI)(AX*1), Y3
	VMOVDQU (SI)(AX*2), Y4
	VMOVDQU 32(SI)(AX*2), Y5
	VMOVDQU (SI)(BX*1), Y6
	VMOVDQU 32(SI)(BX*1), Y7
	VMOVDQU Y0, (DI)
	VMOVDQU Y1, 32(DI)
	VMOVDQU Y2, (DI)(AX*1)
	VMOVDQU Y3, 32(DI)(AX*1)
	VMOVDQU Y4, (DI)(AX*2)
	VMOVDQU Y5, 32(DI)(AX*2)
	VMOVDQU Y6, (DI)(BX*1)
	VMOVDQU Y7, 32(DI)(BX*1)
	ADDQ    $64, SI
	ADDQ    $64, DI
	CMPQ    SI, CX
	JB      line
	VZEROUPPER
	RET

// func copyPastCache(dst, src *byte, length int)
TEXT ·copyPastCache(SB), NOSPLIT, $0-24
	MOVQ dst+0(FP), DI
	MOVQ src+8(FP), SI
	MOVQ length+16(FP), CX
	ADDQ SI, CX // the end of src

line:
	VMOVDQU  (SI), Y0
	VMOVDQU  32(SI), Y1
	VMOVNTDQ Y0, (DI)
	VMOVNTDQ Y1, 32(DI)
	ADDQ     $64, SI
	ADDQ     $64, DI
	CMPQ     SI, CX
	JB       line
	SFENCE // Without it, later stores could overtake these.
	VZEROUPPER
	RET
