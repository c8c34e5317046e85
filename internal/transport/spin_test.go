package transport

import (
	"testing"
	"time"
)

func TestASpinGoesOnForAnnouncedWorkButNotForever(t *testing.T) {
	always := func() bool { return true }
	start := time.Now()
	late := func() bool { return time.Since(start) > 3*spinTime }
	if found := (&Spinner{SingleWaiter: true}).SpinLonger(late, always); !found {
		t.Error("the spin has ended before announced work")
	}
	if found := (&Spinner{SingleWaiter: true}).SpinLonger(func() bool { return false }, always); found {
		t.Error("the spin has found work that never came")
	}
}

func TestASpinFindsWorkWhoseAnnouncementHasJustBeenWithdrawn(t *testing.T) {
	var arrived bool
	ready := func() bool { return arrived }
	announced := func() bool {
		arrived = true
		return false
	}
	// A thread that loses its core for maxSpinTime ends the spin before it asks about an announcement.
	if found := (&Spinner{SingleWaiter: true}).SpinLonger(ready, announced); found != arrived {
		t.Errorf("work has arrived: %v, and was found: %v", arrived, found)
	}
}
