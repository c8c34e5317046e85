package collective

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"strconv"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/testutil"
)

// TestMain runs the tests or, with the argument "rank", acts as one rank. Tests and benchmarks start it that way.
func TestMain(m *testing.M) {
	if len(os.Args) < 2 || os.Args[1] != "rank" {
		goleak.VerifyTestMain(m)
	} else if err := runRank(os.Args[2:]); err != nil {
		log.Fatal(err)
	}
}

// forceAlgorithm makes the algorithm of this name run every operation that it implements, in all groups of this process,
// until undo is called. Any other name changes nothing. No other test may make calls meanwhile.
func forceAlgorithm(name string) (undo func()) {
	usual := algorithms
	for _, a := range usual {
		if a.name == name {
			forced := *a
			forced.suits = func(shape, layout) bool { return true }
			algorithms = append([]*algorithm{&forced}, usual...)
		}
	}
	return func() { algorithms = usual }
}

// runRank takes ADDRESS TRANSPORT DEVICES NAME SIZE RANK ALGORITHM [SCRATCH]. It joins the group, and then runs
// commands from standard input: "trials SEED COUNT", or an operation to time followed by BYTES CALLS.
func runRank(args []string) error {
	number := func(text string) int {
		n, _ := strconv.Atoi(text)
		return n
	}
	defer forceAlgorithm(args[6])()
	ctx := context.Background()
	var opts []Option
	if len(args) > 7 {
		opts = append(opts, WithScratch(number(args[7])), WithLiveness(liveness()))
	}
	c, err := client.Dial(ctx, args[0], client.WithTransport(args[1]), client.WithDevices(args[2]))
	if err != nil {
		return err
	}
	g, err := Join(ctx, c, args[3], number(args[4]), number(args[5]), opts...)
	if err != nil {
		return err
	}
	fmt.Println("joined")
	var data []float32
	for input := bufio.NewScanner(os.Stdin); input.Scan(); {
		var command string
		var amount, calls int
		if _, err := fmt.Sscan(input.Text(), &command, &amount, &calls); err != nil {
			return err
		} else if command == "trials" {
			fmt.Println(runTrials(ctx, g, uint64(amount), calls))
			continue
		} else if data == nil {
			data = make([]float32, 16<<20)
		}
		took, err := timeCalls(ctx, g, command == "broadcast", data[:amount/4], calls)
		if err != nil {
			return err
		}
		fmt.Println(took.Nanoseconds())
	}
	return g.Close()
}

func liveness() time.Duration {
	if testutil.InVM() {
		return 20 * time.Second
	}
	return 10 * time.Second
}

// runTrials prints "begun" after the first trial. It returns "ok", the ranks that a RankError names, or another error.
func runTrials(ctx context.Context, g *Group, seed uint64, count int) any {
	for i := range uint64(count) {
		_, err := newTrial(seed+i, g.Size(), 3000).run(ctx, g)
		if rankErr, ok := errors.AsType[*RankError](err); ok {
			log.Print(err)
			return rankErr.Ranks
		} else if err != nil {
			return err
		} else if i == 0 {
			fmt.Println("begun")
		}
	}
	return "ok"
}

func timeCalls(ctx context.Context, g *Group, broadcasts bool, data []float32, calls int) (time.Duration, error) {
	call := func() error {
		if broadcasts {
			return Broadcast(ctx, g, data, 0)
		}
		return AllReduce(ctx, g, data, Sum)
	}
	err, start := g.Barrier(ctx), time.Now()
	for i := 0; i < calls && err == nil; i++ {
		err = call()
	}
	err, took := errors.Join(err, g.Barrier(ctx)), time.Since(start)
	for i := range data {
		data[i] = float32(i%1000 + g.Rank())
	}
	err = errors.Join(err, call())
	for i, got := range data {
		if broadcasts && got != float32(i%1000) || !broadcasts && got != float32(2*(i%1000)+1) {
			return 0, errors.Join(err, errors.New("a wrong result"))
		}
	}
	return took, err
}
