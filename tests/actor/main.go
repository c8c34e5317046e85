// Command actor is a client in a process of its own, so that tests can stop and kill it. Its arguments are an address,
// a transport, a device, and perhaps the size above which it stripes values. It reads one command from each line of its
// input, and answers each with one line.
package main

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/testutil/history"
	"github.com/remotedram/remotedram/internal/testutil/jobs"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	_ "github.com/remotedram/remotedram/internal/transport/ucx/nohooks" // for a quick start
	"github.com/remotedram/remotedram/kvstore"
)

type actor struct {
	*client.Client
	reservation *client.Reservation
	value       []byte
	view        *client.View
	// report ends what endure began, and returns its history.
	report func() (string, error)
	ledger *history.Ledger
	jobs   *jobs.Round
	// followed ends what follow began.
	followed func() (int, error)
}

func main() {
	ctx := context.Background()
	fmt.Println("started")
	options := []client.Option{client.WithTransport(os.Args[2]), client.WithDevices(os.Args[3])}
	if len(os.Args) > 4 {
		above, _ := strconv.ParseInt(os.Args[4], 10, 64)
		options = append(options, client.WithStripesAbove(above))
	}
	c, err := client.Dial(ctx, os.Args[1], options...)
	if err != nil {
		log.Fatal(err)
	}
	a := &actor{Client: c}
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		answer, err := a.run(ctx, lines.Text())
		for _, kind := range []error{kvstore.ErrNotFound, kvstore.ErrUnavailable, kvstore.ErrOutcomeUnknown} {
			if errors.Is(err, kind) {
				err = kind
			}
		}
		if err != nil {
			answer = strings.ReplaceAll(err.Error(), "\n", "; ")
		}
		fmt.Println(answer)
	}
}

// run executes a command of the form VERB [KEY [SIZE [ID]]].
func (a *actor) run(ctx context.Context, line string) (answer any, err error) {
	var verb, key string
	var size int
	var id uint64
	_, _ = fmt.Sscan(line, &verb, &key, &size, &id)
	switch verb {
	case "reserve":
		a.reservation, err = a.Reserve(ctx, key, int64(size))
		if err != nil {
			return nil, err
		}
		a.value = pattern.New(id, size)
		return "ok", a.reservation.Fill(ctx, a.value[:size/2], 0)
	case "write":
		return "ok", a.reservation.Fill(ctx, a.value, 0)
	case "commit":
		_, err := a.reservation.Commit(ctx)
		return "ok", err
	case "put":
		_, err := a.Put(ctx, key, pattern.New(id, size))
		return "ok", err
	case "get":
		value, _, err := a.Get(ctx, key)
		return pattern.Identify(value), err
	case "get-many":
		for dst := make([]byte, 1<<10); size > 0 && err == nil; size-- {
			_, _, err = a.GetInto(ctx, key, dst)
		}
		return "ok", err
	case "flush":
		return "ok", a.Flush(ctx)
	case "view":
		a.view, _, err = a.View(ctx, key)
		return "ok", err
	case "look":
		return pattern.Identify(a.view.Bytes()), nil
	case "get-and-stop":
		return a.getAndStop(ctx, key, size)
	case "churn":
		return "ok", a.churn(ctx, key)
	case "path":
		return a.Path().Name, nil
	case "endure":
		a.endure(key, size, id)
		return "ok", nil
	case "ledger":
		a.keepLedger(id)
		return "ok", nil
	case "start-jobs":
		return "ok", a.startJobs(ctx, key, id)
	case "check-jobs":
		return "ok", a.checkJobs(ctx)
	case "collect":
		return collectGarbage(key)
	case "put-until-killed":
		return "ok", a.putUntilKilled(ctx, key, size, id)
	case "commit-until-killed":
		return "ok", a.commitUntilKilled(ctx, key, size)
	case "follow", "follow-through-full-disks":
		a.follow(key, verb != "follow")
		return "ok", nil
	case "followed":
		return a.followed()
	case "garbage":
		return a.garbage(ctx)
	case "report":
		// The function holds a whole history, which must not count as this process's memory afterwards.
		report := a.report
		a.report = nil
		return report()
	case "race":
		return a.race(ctx, key, size, id, false)
	case "overflow":
		return a.race(ctx, key, size, id, true)
	default:
		return nil, fmt.Errorf("unknown command %q", line)
	}
}

// getAndStop stops the whole process as soon as the first bytes of a get have landed.
func (a *actor) getAndStop(ctx context.Context, key string, size int) (uint64, error) {
	buffer, err := a.Alloc(size)
	if err != nil {
		return 0, err
	}
	defer buffer.Free()
	dst := buffer.Bytes() // off the heap, so the race detector lets it be watched
	var n int
	var get errgroup.Group
	get.Go(func() (err error) {
		n, _, err = a.GetInto(ctx, key, dst)
		return err
	})
	for start := time.Now(); dst[0] == 0 && time.Since(start) < time.Minute; {
		runtime.Gosched()
	}
	if err := errors.Join(syscall.Kill(os.Getpid(), syscall.SIGSTOP), get.Wait()); err != nil {
		return 0, err
	}
	return pattern.Identify(dst[:n]), nil
}

// churn keeps every kind of pin, reservation and transfer under way, for a minute.
func (a *actor) churn(ctx context.Context, key string) error {
	value := pattern.New(7, 600_000)
	group, ctx := errgroup.WithContext(ctx)
	for _, work := range []func() error{
		func() error {
			return a.PutBatch(ctx, []kvstore.Write{{Key: key, Value: value}, {Key: key + "/small", Value: value[:100]}})
		},
		func() error {
			view, _, err := a.View(ctx, key)
			if err == nil {
				view.Release()
			}
			return err
		},
		func() error {
			w, err := a.NewWriter(ctx, key)
			if err != nil {
				return err
			}
			_, _ = w.Write(value[:300_000])
			_, _ = w.Write(value[300_000:])
			_, err = w.Commit()
			return err
		},
	} {
		group.Go(func() (err error) {
			for start := time.Now(); err == nil && time.Since(start) < time.Minute; {
				err = work()
			}
			return err
		})
	}
	return group.Wait()
}

// startRacers runs two racers. wait returns their history as JSON, once they have ended.
func startRacers(seedText string, id uint64, racer func(seed, id uint64) ([]history.Op, error)) (wait func() (string, error)) {
	var seed uint64
	_, _ = fmt.Sscan(seedText, &seed)
	var ops [2][]history.Op
	var group errgroup.Group
	for i := range ops {
		group.Go(func() (err error) {
			ops[i], err = racer(seed, 2*id+uint64(i))
			return err
		})
	}
	return func() (string, error) {
		if err := group.Wait(); err != nil {
			return "", err
		}
		text, err := json.Marshal(append(ops[0], ops[1]...))
		return string(text), err
	}
}

func (a *actor) race(ctx context.Context, seedText string, steps int, id uint64, overflow bool) (string, error) {
	wait := startRacers(seedText, id, func(seed, id uint64) ([]history.Op, error) {
		return history.Race(ctx, a.Client, seed, id, steps, overflow)
	})
	return wait()
}

// endure starts racers that go on through a cluster's faults.
func (a *actor) endure(seedText string, rareSize int, id uint64) {
	running, stop := context.WithCancel(context.Background())
	wait := startRacers(seedText, id, func(seed, id uint64) ([]history.Op, error) {
		return history.Endure(running, a.Client, seed, id, rareSize)
	})
	a.report = func() (string, error) {
		stop()
		ops, err := wait()
		if err != nil {
			return err.Error(), nil // as an answer, or main would shorten the error to its kind
		}
		return ops, nil
	}
}
