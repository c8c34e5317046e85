package parallel

import "testing"

func TestAYielderOffersItsCoreEveryFewStepsUntilItHasLostEnough(t *testing.T) {
	var y Yielder
	for range stepsPerYield - 1 {
		y.Step()
	}
	if y.yielded != 0 {
		t.Error("it has yielded too early")
	}
	// Each offer takes some time, so the loop ends long before its bound.
	for i := 0; y.yielded < maxYielded && i < int(maxYielded)*stepsPerYield; i++ {
		y.Step()
	}
	lost := y.yielded
	for range 10 * stepsPerYield {
		y.Step()
	}
	if lost < maxYielded || y.yielded != lost {
		t.Errorf("it has lost %v, and then %v", lost, y.yielded)
	}
}
