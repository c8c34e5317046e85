package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/remotedram/remotedram/internal/base/retry"
	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/proto"
)

// newAcceptLoss returns `rdram accept-loss`. [acceptLoss] describes its steps.
func newAcceptLoss() *cobra.Command {
	command := &cobra.Command{
		Use:   "accept-loss",
		Short: "Give up what is lost, so that every key is served again",
		Long: "Give up what is lost, and print what that is. A partition whose replicas are all down goes back\n" +
			"to the newest older copy that a running node has, which may lack later writes. If there is none, it\n" +
			"starts empty. Its old replicas are removed from the cluster, so their keys stay lost even if they restart.\n" +
			"Single keys whose latest values are lost are given up too. First start every node that can be started.",
		Args: cobra.NoArgs,
	}
	conn := connectionFlags(command)
	withoutQuorum := command.Flags().Bool("without-quorum", false,
		"if the quorum is gone too, start a new one; first make sure that the missing nodes are dead")
	command.RunE = action(func(ctx context.Context, _ []string) error {
		return acceptLoss(ctx, conn, *withoutQuorum)
	})
	return command
}

// acceptLoss sends two admin commands: the first gives up lost partitions, and the second gives up single lost keys.
// It reads the status between them to print which keys those are. A partition's lost keys show only once the first
// command has put it back in service, and after the second no node remembers them.
func acceptLoss(ctx context.Context, conn *connection, withoutQuorum bool) error {
	before, err := askStatus(ctx, conn)
	if err != nil {
		return err
	}
	// Only a quorum renews leases. If one still existed, --without-quorum forced nothing, and needs no warning.
	hadQuorum := slices.ContainsFunc(before.GetNodes(), (*proto.NodeStatus).GetLeased)
	partitions := &proto.AdminCommand{Action: proto.AdminCommand_ACTION_ACCEPT_LOSS, WithoutQuorum: withoutQuorum}
	err = sendAdmin(ctx, conn, partitions, func(ctx context.Context, address string, response *proto.AdminResponse) error {
		text := describeLostPartitions(response)
		if withoutQuorum && !hadQuorum {
			text += "there is a quorum again; if the missing nodes had one of their own meanwhile, any key may lack the writes that they took\n"
		}
		if err := printf("%s", text); err != nil {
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
	return sendAdmin(ctx, conn, keys, func(ctx context.Context, address string, _ *proto.AdminResponse) error {
		if err := printf("%s", describeLostKeys(served.StatusResponse)); err != nil {
			return err
		}
		return awaitGivenUp(ctx, address)
	})
}

// describeLostPartitions says how many partitions were emptied, and which fell back to the older copy of which node.
func describeLostPartitions(response *proto.AdminResponse) string {
	var text strings.Builder
	fmt.Fprintf(&text, "%d partitions were lost, and are now empty\n", response.GetEmptiedPartitions())
	for _, fallback := range response.GetFallbacks() {
		fmt.Fprintf(&text, "%d partitions now have the older copy of %s, which may lack later writes and deletes: %s\n",
			len(fallback.GetPartitions()), quote(fallback.GetAddress()), numberRanges(fallback.GetPartitions()))
	}
	return text.String()
}

// describeLostKeys lists the keys that are about to be given up. It returns "" if there are none.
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

// numberRanges formats 1, 2, 3 and 7 as "1-3,7".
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

// giveUpTimeout is how long awaitGivenUp waits for the primaries to give up their lost keys.
const giveUpTimeout = 30 * time.Second

// awaitGivenUp polls the status until no key is lost, so that the next command of a script finds none.
func awaitGivenUp(ctx context.Context, address string) error {
	for began := time.Now(); time.Since(began) < giveUpTimeout; {
		status, err := control.Status(ctx, address)
		if err != nil {
			return fmt.Errorf("the loss is accepted, but: %w", err)
		}
		if status.GetCluster().GetLostKeys() == 0 {
			return nil
		}
		_ = retry.Sleep(ctx, pollInterval)
	}
	return errors.New("the loss is accepted, but some keys are still lost; see `rdram status`")
}

// lostKeyNames returns the lost keys that a status names, sorted. They may be fewer than the status counts, and nodes
// name them only to an admin of all keys.
func lostKeyNames(status *proto.StatusResponse) (names []string) {
	for _, node := range status.GetNodes() {
		for _, name := range node.GetLostKeyNames() {
			names = append(names, string(name))
		}
	}
	slices.Sort(names)
	return names
}

// someKeys lists the first few names on one line, and says how many of count keys it leaves out.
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
