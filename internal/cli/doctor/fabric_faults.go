package doctor

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"strings"
	"time"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/kvstore"
)

// The faults of [Fabric.Check]. Each value here repeats one byte, its version, so a value that is partly another's shows.

const (
	// Versions lie between 1 and lastVersion. garbage is what a buffer holds when no put may read it.
	lastVersion, garbage = 200, 0xEE
	// Puts are cancelled so many times, or for so long.
	cancelRounds, cancelTime = 40, 5 * time.Second
	// watchTime is how long this client's gets are watched after another client has been killed.
	watchTime = time.Second
)

func fill(value []byte, version byte) {
	for i := range value {
		value[i] = version
	}
}

// checkWhole gets a key into buffer, and returns an error unless it has a whole version of that length.
func (r *fabricRun) checkWhole(ctx context.Context, key string, buffer []byte) error {
	n, _, err := r.client.GetInto(ctx, key, buffer)
	if err != nil {
		return err
	} else if !isWhole(buffer[:n], len(buffer)) {
		return fmt.Errorf("key %s came back with wrong bytes", key)
	}
	return nil
}

func isWhole(value []byte, length int) bool {
	return len(value) == length && value[0] >= 1 && value[0] <= lastVersion && bytes.Count(value, value[:1]) == length
}

// cancelPuts gives up puts at random moments, and overwrites their buffer at once. The node must store none of that.
func (r *fabricRun) cancelPuts(ctx context.Context) error {
	buffer, err := r.client.Alloc(r.large)
	if err != nil {
		return err
	}
	defer buffer.Free()
	key, value := r.keys[0], buffer.Bytes()
	fill(value, lastVersion)
	start := time.Now()
	if _, err := r.client.Put(ctx, key, value, kvstore.TTL(keyLife)); err != nil {
		return err
	}
	putTime := time.Since(start)
	var rounds, interrupted int
	for ; rounds < cancelRounds && time.Since(start) < cancelTime; rounds++ {
		fill(value, byte(1+rounds))
		limited, cancel := context.WithTimeout(ctx, rand.N(putTime))
		_, err := r.client.Put(limited, key, value, kvstore.TTL(keyLife))
		fill(value, garbage)
		expired := limited.Err() != nil
		cancel()
		if err != nil && !expired {
			return err
		} else if err != nil {
			interrupted++
		}
		if err := r.checkWhole(ctx, key, value); err != nil {
			return fmt.Errorf("after a cancelled put: %w", err)
		}
	}
	r.ok("%d of %d puts were interrupted, and each left a whole value", interrupted, rounds)
	return nil
}

// killClient kills another process while it puts. Its key must stay whole, and this client's calls must go on, although the node
// may serve both with one UCX worker.
func (r *fabricRun) killClient(ctx context.Context) error {
	path := r.client.Path()
	if path.Emulated {
		r.ok("not tried, since UCX's emulation would abort the node")
		return nil
	}
	job := VictimJob{Address: r.Address, Transport: path.Name, Key: r.keys[1], Size: r.large}
	if err := r.startAndKill(ctx, job); err != nil {
		return err
	}
	value := make([]byte, r.large)
	var slowest time.Duration
	for killed := time.Now(); time.Since(killed) < watchTime; {
		start := time.Now()
		if err := r.checkWhole(ctx, job.Key, value); err != nil {
			return fmt.Errorf("after a client was killed: %w", err)
		}
		// A get may not involve the node, but a put does.
		if _, err := r.client.Put(ctx, r.keys[0], value, kvstore.TTL(keyLife)); err != nil {
			return fmt.Errorf("after a client was killed: %w", err)
		}
		slowest = max(slowest, time.Since(start))
	}
	r.ok("a client was killed while it put; its value is whole, and the slowest get and put afterwards took %v", slowest.Round(time.Millisecond))
	return nil
}

// startAndKill returns once the job's process has put a value, and has then been killed.
func (r *fabricRun) startAndKill(ctx context.Context, job VictimJob) error {
	victim := r.Victim(ctx, job)
	var log strings.Builder
	victim.Stderr = &log
	output, err := victim.StdoutPipe()
	if err == nil {
		err = victim.Start()
	}
	if err != nil {
		return fmt.Errorf("start a second client: %w", err)
	}
	_, err = bufio.NewReader(output).ReadString('\n')
	time.Sleep(rand.N(20 * time.Millisecond))
	_ = victim.Process.Kill()
	_ = victim.Wait() // It reports the kill.
	if err != nil {
		return fmt.Errorf("a second client has put nothing: %s", strings.TrimSpace(log.String()))
	}
	return nil
}

// VictimJob is the work of the process that [Fabric.Check] kills. As text, it can be the value of a flag.
type VictimJob struct {
	Address, Transport, Key string
	Size                    int
}

// MarshalText implements [encoding.TextMarshaler].
func (j VictimJob) MarshalText() ([]byte, error) {
	return fmt.Appendf(nil, "%s %s %s %d", j.Address, j.Transport, j.Key, j.Size), nil
}

// UnmarshalText implements [encoding.TextUnmarshaler].
func (j *VictimJob) UnmarshalText(text []byte) error {
	_, err := fmt.Sscan(string(text), &j.Address, &j.Transport, &j.Key, &j.Size)
	if err != nil || !strings.HasPrefix(j.Key, KeyPrefix) || j.Size < minLarge || j.Size > maxLarge {
		return fmt.Errorf("%q is no job of `rdram doctor --fabric`", text)
	}
	return nil
}

// Run puts versions of the job's key, and writes a line to started after the first. If nobody kills it, it ends with an error
// when the test's time is over.
func (j VictimJob) Run(ctx context.Context, c *client.Client, started io.Writer) error {
	ctx, cancel := context.WithTimeout(ctx, fabricTimeout)
	defer cancel()
	// Two versions take turns, so that nearly all the time is spent in a put.
	buffer, err := c.Alloc(2 * j.Size)
	if err != nil {
		return err
	}
	defer buffer.Free()
	values := [2][]byte{buffer.Bytes()[:j.Size], buffer.Bytes()[j.Size:]}
	fill(values[0], 1)
	fill(values[1], 2)
	for i := 0; err == nil; i++ {
		_, err = c.Put(ctx, j.Key, values[i%2], kvstore.TTL(keyLife))
		if i == 0 && err == nil {
			_, err = fmt.Fprintln(started, "putting")
		}
	}
	return err
}
