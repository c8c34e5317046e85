package clock

import (
	"math/rand/v2"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"
)

// machine is a pair of clocks that a test moves.
type machine struct {
	awake, asleep time.Duration
	bootReads     int
	// interrupt, if set, runs before and after each reading of either clock.
	interrupt func()
}

func (m *machine) boot() time.Duration { return m.awake + m.asleep }

// suspend takes as little monotonic time as the package allows for.
func (m *machine) suspend(d time.Duration) {
	m.awake += maxOffsetAge
	m.asleep += d
}

func (m *machine) read(source func() time.Duration) time.Duration {
	if m.interrupt != nil {
		m.interrupt()
		defer m.interrupt()
	}
	return source()
}

func (m *machine) clock() *bootClock {
	monotonic := func() time.Duration {
		return m.read(func() time.Duration { return m.awake })
	}
	boot := func() time.Duration {
		m.bootReads++
		return m.read(m.boot)
	}
	return newBootClock(monotonic, boot)
}

func TestTheFirstReadingAfterASuspendIncludesIt(t *testing.T) {
	m := &machine{awake: time.Second}
	c := m.clock()
	for _, d := range []time.Duration{0, time.Hour, time.Millisecond} {
		m.suspend(d)
		got := c.now()
		if got != m.boot() {
			t.Errorf("after a suspend of %v the clock shows %v, want %v", d, got, m.boot())
		}
	}
}

func TestFrequentReadingsShareOneSystemCall(t *testing.T) {
	m := new(machine)
	c := m.clock()
	for range 1000 {
		c.now()
		m.awake += maxOffsetAge / 100
	}
	if m.bootReads != 10 {
		t.Errorf("1000 readings made %d system calls, want 10", m.bootReads)
	}
}

// Between any two steps of a reading, the caller may be stopped, the machine may be
// suspended, and other callers may read the clock.
func TestAReadingIsRightHoweverItIsInterrupted(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		rng := rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0))
		m := &machine{awake: time.Hour, asleep: time.Duration(rng.IntN(3)-1) * time.Minute}
		c := m.clock()
		var latest time.Duration
		check := func() {
			earliest := max(latest, m.boot()-maxOffsetAge)
			got := c.now()
			if got < earliest || got > m.boot() {
				t.Fatalf("the clock shows %v, want %v to %v", got, earliest, m.boot())
			}
			latest = max(latest, got)
		}
		othersLeft := 500
		m.interrupt = func() {
			m.awake += time.Duration(rng.IntN(1000))
			switch event := rng.IntN(20); {
			case event == 0:
				m.suspend(time.Duration(rng.Int64N(int64(time.Hour))))
			case event == 1:
				m.awake += time.Duration(rng.Int64N(int64(3 * maxOffsetAge)))
			case event == 2 && othersLeft > 0:
				othersLeft--
				check()
			}
		}
		for range 1000 {
			check()
		}
	})
}

func TestNowFollowsTheKernel(t *testing.T) {
	var wg sync.WaitGroup
	for range 4 {
		wg.Go(func() {
			var previous time.Duration
			for range 20_000 {
				earliest := max(previous, readBootTime()-maxOffsetAge)
				got := Now()
				latest := readBootTime()
				if got < earliest || got > latest {
					t.Errorf("the clock shows %v, want %v to %v", got, earliest, latest)
					return
				}
				previous = got
			}
		})
	}
	wg.Wait()
}

// The test runs itself again in a time namespace that looks as if the machine had been
// suspended for a day. On a machine that never was, the two clocks cannot be told apart.
func TestNowIsAheadOfTheMonotonicClockByTheTimeSuspended(t *testing.T) {
	const inside = "RDRAM_TEST_IN_TIME_NAMESPACE"
	if os.Getenv(inside) != "" {
		var monotonic unix.Timespec
		err := unix.ClockGettime(unix.CLOCK_MONOTONIC, &monotonic)
		if err != nil {
			t.Fatal(err)
		}
		ahead := Now() - time.Duration(monotonic.Nano())
		if ahead < 24*time.Hour-maxOffsetAge {
			t.Fatalf("the clock is %v ahead of the monotonic one, want a day", ahead)
		}
		return
	}
	unshare := func(command ...string) *exec.Cmd {
		return exec.Command("unshare", append([]string{"--map-root-user", "--time", "--boottime=86400", "--fork"}, command...)...)
	}
	output, err := unshare("true").CombinedOutput()
	if err != nil {
		t.Skipf("this machine gives no time namespace: %v: %s", err, output)
	}
	child := unshare(os.Args[0], "-test.v", "-test.run=^"+t.Name()+"$")
	child.Env = []string{inside + "=1"}
	output, err = child.CombinedOutput()
	if err != nil || !strings.Contains(string(output), "--- PASS: "+t.Name()) {
		t.Fatalf("in the namespace: %v\n%s", err, output)
	}
}

func BenchmarkClocks(b *testing.B) {
	b.Run("Now", func(b *testing.B) {
		for b.Loop() {
			Now()
		}
	})
	b.Run("time.Since", func(b *testing.B) {
		for b.Loop() {
			_ = time.Since(started)
		}
	})
	b.Run("system call", func(b *testing.B) {
		for b.Loop() {
			readBootTime()
		}
	})
}
