package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/proto"
)

func newAcceptLoss() *cobra.Command {
	var withoutQuorum bool
	command := &cobra.Command{
		Use:   "accept-loss",
		Short: "Give up what is lost, so that every key is served again",
		Long: "Give up what is lost, and print what that is. A partition whose replicas are all down goes back\n" +
			"to the newest older copy that a running node has, which may lack later writes. If there is none, it\n" +
			"starts empty. The nodes that held it are removed, so their keys do not return even if they do.\n" +
			"Single keys whose latest values are lost are given up too. First start every node that can be started.",
		Args: cobra.NoArgs,
	}
	conn := connectionFlags(command)
	command.Flags().BoolVar(&withoutQuorum, "without-quorum", false,
		"if the quorum is gone too, start a new one; first make sure that the missing nodes are dead")
	command.RunE = action(func(ctx context.Context, _ []string) error {
		return acceptLoss(ctx, conn, withoutQuorum)
	})
	return command
}

// acceptLoss gives two orders. The lost keys of a partition show only once the first has had
// it served again, and after the second no node remembers which they were.
func acceptLoss(ctx context.Context, conn *connection, withoutQuorum bool) error {
	output := escapingWriter{os.Stdout}
	before, err := askStatus(ctx, conn)
	if err != nil {
		return err
	}
	hadQuorum := slices.ContainsFunc(before.GetNodes(), (*proto.NodeStatus).GetLeased)
	partitions := &proto.AdminCommand{Action: proto.AdminCommand_ACTION_ACCEPT_LOSS, WithoutQuorum: withoutQuorum}
	err = order(ctx, conn, partitions, func(ctx context.Context, address string, response *proto.AdminResponse) error {
		text := describeLostPartitions(response)
		if withoutQuorum && !hadQuorum {
			text += "there is a quorum again; if the missing nodes had one of their own meanwhile, any key may lack the writes that they took\n"
		}
		if _, err := io.WriteString(output, text); err != nil {
			return err
		}
		return awaitMap(ctx, address, response)
	})
	if err != nil {
		return err
	}

	served, err := askStatus(ctx, conn)
	if err != nil {
		return err
	}
	keys := &proto.AdminCommand{Action: proto.AdminCommand_ACTION_GIVE_UP_KEYS}
	return order(ctx, conn, keys, func(ctx context.Context, address string, _ *proto.AdminResponse) error {
		if _, err := io.WriteString(output, describeLostKeys(served.StatusResponse)); err != nil {
			return err
		}
		return awaitGivenUp(ctx, address)
	})
}

func describeLostPartitions(response *proto.AdminResponse) string {
	var text strings.Builder
	fmt.Fprintf(&text, "%d partitions were lost, and are now empty\n", response.GetEmptiedPartitions())
	for _, fallback := range response.GetFallbacks() {
		fmt.Fprintf(&text, "%d partitions now have the older copy of %s, which may lack later writes and deletes: %s\n",
			len(fallback.GetPartitions()), quote(fallback.GetAddress()), numberRanges(fallback.GetPartitions()))
	}
	return text.String()
}

func describeLostKeys(status *proto.StatusResponse) string {
	var text strings.Builder
	count, names := status.GetCluster().GetLostKeys(), lostKeyNames(status)
	if count > 0 {
		fmt.Fprintf(&text, "%d keys had lost their latest values, and are given up\n", count)
	}
	for _, name := range names {
		fmt.Fprintln(&text, " ", quote(name))
	}
	if len(names) > 0 && count > uint64(len(names)) {
		fmt.Fprintf(&text, "  and %d more\n", count-uint64(len(names)))
	}
	return text.String()
}

// numberRanges spells 1, 2, 3 and 7 as "1-3,7".
func numberRanges(numbers []uint32) string {
	var ranges []string
	for rest := slices.Sorted(slices.Values(numbers)); len(rest) > 0; {
		length := 1
		for length < len(rest) && rest[length] == rest[length-1]+1 {
			length++
		}
		text := fmt.Sprint(rest[0])
		if length > 1 {
			text += fmt.Sprint("-", rest[length-1])
		}
		ranges = append(ranges, text)
		rest = rest[length:]
	}
	return strings.Join(ranges, ",")
}

// giveUpTime is how long the primaries have to act on the order.
const giveUpTime = 30 * time.Second

// awaitGivenUp returns once no key is lost, so that the next command of a script finds none.
func awaitGivenUp(ctx context.Context, address string) error {
	for began := time.Now(); time.Since(began) < giveUpTime; time.Sleep(100 * time.Millisecond) {
		status, err := control.Status(ctx, address)
		if err != nil {
			return fmt.Errorf("the loss is accepted, but: %w", err)
		}
		if status.GetCluster().GetLostKeys() == 0 {
			return nil
		}
	}
	return errors.New("the loss is accepted, but some keys are still lost; see `rdram status`")
}

// lostKeyNames returns, in order, those of the lost keys that a status names. Only an admin of all keys is told any.
func lostKeyNames(status *proto.StatusResponse) (names []string) {
	for _, node := range status.GetNodes() {
		for _, name := range node.GetLostKeyNames() {
			names = append(names, string(name))
		}
	}
	slices.Sort(names)
	return names
}

// someKeys returns one line with the first few names of so many keys.
func someKeys(names []string, count uint64) string {
	const few = 5
	var quoted []string
	for _, name := range names[:min(len(names), few)] {
		quoted = append(quoted, quote(name))
	}
	text := strings.Join(quoted, ", ")
	if count > uint64(len(quoted)) {
		text += fmt.Sprintf(" and %d more", count-uint64(len(quoted)))
	}
	return text
}
