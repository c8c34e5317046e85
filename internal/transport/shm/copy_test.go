package shm

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"pgregory.net/rapid"
)

func TestCopiesSetEveryByteAndNoOther(t *testing.T) {
	t.Run("out", func(t *testing.T) { checkCopy(t, copyOut) })
	t.Run("in", func(t *testing.T) { checkCopy(t, copyIn) })
}

func checkCopy(t *testing.T, copyBytes func(dst, src []byte)) {
	const margin = 128
	source := make([]byte, 1<<20+2*margin)
	_, _ = rand.NewChaCha8([32]byte{}).Read(source)
	rapid.Check(t, func(t *rapid.T) {
		size := rapid.OneOf(rapid.IntRange(0, 1<<20), rapid.IntRange(32<<10, 48<<10)).Draw(t, "size")
		from, to := rapid.IntRange(0, margin).Draw(t, "from"), rapid.IntRange(0, margin).Draw(t, "to")
		got, want := make([]byte, size+2*margin), make([]byte, size+2*margin)
		copyBytes(got[to:][:size], source[from:][:size])
		copy(want[to:], source[from:][:size])
		if !bytes.Equal(got, want) {
			t.Fatal("the copy differs")
		}
	})
}
