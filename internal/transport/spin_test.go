package transport

import "testing"

func TestASpinnerBacksOffAndRecovers(t *testing.T) {
	defer func(before int32) { maxSpinning = before }(maxSpinning)
	maxSpinning = 1
	var s Spinner
	// spins runs a number of waits, and returns how many of them polled more than once.
	spins := func(waits int, pays bool) (count int) {
		for range waits {
			looks := 0
			s.Spin(func() bool {
				looks++
				return pays && looks > 1
			})
			count += min(looks-1, 1)
		}
		return count
	}
	if n := spins(1000, false); n > 30 {
		t.Errorf("%d of 1000 waits spun in vain", n)
	}
	if n := spins(1000, true); n < 900 {
		t.Errorf("only %d of 1000 waits spun once that paid again", n)
	}
}
