package transport

import (
	"testing"
	"time"
)

func TestALinkIsCountedOnceInEachPeriod(t *testing.T) {
	var hot, quiet LinkLoad
	for period := int64(-3); period < 0; period++ {
		for range 1000 {
			hot.countAsBusy(period)
		}
		if busy := quiet.countAsBusy(period); busy != 2 {
			t.Errorf("two links were counted as %d", busy)
		}
	}
}

func TestACrowdEndsWhenItsSignsDo(t *testing.T) {
	crowdedUntil.Store(0)
	for range maxSpinning {
		BeginCall()
		defer EndCall()
	}
	if crowdedUntil.Load() != 0 {
		t.Error("as many calls as may spin made a crowd")
	}
	BeginCall()
	EndCall()
	if crowdedUntil.Load() == 0 {
		t.Error("one more call made no crowd")
	}
	time.Sleep(crowdedFor)
	if Crowded() {
		t.Error("the crowd has outlasted its sign")
	}
}
