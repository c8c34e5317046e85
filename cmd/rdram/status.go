package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/base/parse"
	"github.com/remotedram/remotedram/internal/base/retry"
	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/protocol/compat"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

// pollInterval is the pause of a command that polls the status while it waits for a change. Such a loop can ignore the
// pause's error, because the next poll then fails too.
const pollInterval = 100 * time.Millisecond

// statusJSON is the output of `rdram status --json`. The cluster and the nodes have the fields of their messages in
// proto/node.proto. Scripts depend on all these names.
type statusJSON struct {
	Cluster messageJSON   `json:"cluster"`
	Client  pathJSON      `json:"client"`
	Nodes   []messageJSON `json:"nodes"`
}

// pathJSON is this client's [client.Path] to the node that answered.
type pathJSON struct {
	Path          string   `json:"path"`
	OneSided      bool     `json:"one_sided"`
	Emulated      bool     `json:"emulated"`
	UCXTransports []string `json:"ucx_transports"`
	Skipped       []string `json:"skipped"`
	Checked       bool     `json:"checked"`
	Encrypted     bool     `json:"encrypted"`
	NICs          []string `json:"nics"`
}

// messageJSON is a protobuf message for encoding/json. Protobuf's own JSON would print 64-bit numbers as strings.
type messageJSON map[string]any

// report is a cluster's status, and this client's path to the node that gave it.
type report struct {
	*proto.StatusResponse
	path client.Path
	nics []client.NIC
}

// newStatus returns `rdram status`. An unhealthy cluster exits with 1 and prints no error, because the status says what is
// wrong. With --watch, neither bad health nor a failure to connect ends the command.
func newStatus() *cobra.Command {
	command := &cobra.Command{
		Use:   "status",
		Short: "Show the cluster's health and its nodes",
		Long: "Show the cluster's health, its nodes, what is moving, and which keys are lost. It answers without\n" +
			"a quorum too. It exits with 0 only if the cluster is healthy.",
		Args: cobra.NoArgs,
	}
	conn := connectionFlags(command)
	asJSON := command.Flags().Bool("json", false, "print JSON")
	watch := command.Flags().BoolP("watch", "w", false, "print again every second, until interrupted")
	verbose := command.Flags().BoolP("verbose", "v", false, "add each node's memory in detail, which is always shown for a single node")
	command.RunE = action(func(ctx context.Context, _ []string) error {
		show := func(r report) error { return printStatus(r, *verbose) }
		if *asJSON {
			show = printStatusJSON
		}
		if *watch {
			return watchStatus(ctx, conn, show, isTerminal(os.Stdout) && !*asJSON)
		}
		r, err := askStatus(ctx, conn)
		if err == nil {
			err = show(r)
		}
		if err == nil && r.GetCluster().GetHealth() != "healthy" {
			return errShown
		}
		return err
	})
	return command
}

// askStatus connects, and returns the cluster's status. It works even if the node has reached its limit of sessions, or is
// of a release with which the chosen transport cannot work.
func askStatus(ctx context.Context, conn *connection) (report, error) {
	var answer report // valid only if with succeeds, since its work may otherwise still be running
	err := conn.with(ctx, func(ctx context.Context, store *client.Client) error {
		status, err := control.Status(ctx, store.Path().Address)
		answer = report{status, store.Path(), store.NICs()}
		return err
	})
	if errors.Is(err, kvstore.ErrFull) || errors.Is(err, compat.ErrMismatch) {
		return askWithoutSession(ctx, conn, err)
	}
	if err != nil {
		return report{}, err
	}
	return answer, nil
}

// askWithoutSession asks each address for the status by plain gRPC, until one answers. refusal is the error with which
// a node refused a session.
func askWithoutSession(ctx context.Context, conn *connection, refusal error) (r report, err error) {
	ctx, err = conn.identify(ctx)
	if err != nil {
		return r, err
	}
	addresses, err := parse.Addresses(conn.addresses)
	for _, address := range addresses {
		r.StatusResponse, err = control.Status(ctx, address)
		if err == nil {
			r.path = client.Path{Address: address, Name: "grpc", Skipped: []string{"a session: " + refusal.Error()}}
			break
		}
	}
	return r, err
}

// watchStatus shows the status every second until ctx ends. It adds the nodes of each answer to the addresses that it
// tries, so it goes on working when the node that it first asked dies.
func watchStatus(ctx context.Context, conn *connection, show func(report) error, redraw bool) error {
	given := conn.addresses
	for ctx.Err() == nil {
		r, err := askStatus(ctx, conn)
		switch {
		case ctx.Err() != nil:
			return nil
		case errors.As(err, new(usageError)):
			return err
		case redraw:
			fmt.Print("\x1b[H\x1b[2J") // clears the screen
		}
		if err != nil {
			printError(err)
		} else {
			if err := show(r); err != nil {
				return err
			}
			conn.addresses = given
			for _, node := range r.GetNodes() {
				conn.addresses += "," + node.GetAddress()
			}
		}
		_ = retry.Sleep(ctx, time.Second)
	}
	return nil
}

// printStatusJSON prints a report as one line, so that --watch gives a stream that a script can read line by line.
func printStatusJSON(status report) error {
	path := status.path
	out := statusJSON{
		Cluster: fieldsOf(status.GetCluster().ProtoReflect()),
		// The lists are copied so that an empty one prints as [] and not as null.
		Client: pathJSON{
			Path: path.Name, OneSided: path.OneSided, Emulated: path.Emulated, Checked: path.Checked, Encrypted: path.Encrypted,
			UCXTransports: append([]string{}, path.UCXTransports...), Skipped: append([]string{}, path.Skipped...), NICs: []string{},
		},
	}
	for _, nic := range status.nics {
		out.Client.NICs = append(out.Client.NICs, nic.Name)
	}
	for _, node := range status.GetNodes() {
		out.Nodes = append(out.Nodes, fieldsOf(node.ProtoReflect()))
	}
	return printJSON(os.Stdout, out)
}

// fieldsOf converts a message, including its fields with zero values, so that a script finds every field.
func fieldsOf(message protoreflect.Message) messageJSON {
	out := messageJSON{}
	fields := message.Descriptor().Fields()
	for i := range fields.Len() {
		field := fields.Get(i)
		switch name, value := string(field.Name()), message.Get(field); {
		case field.IsList():
			items := make([]any, value.List().Len())
			for i := range items {
				items[i] = value.List().Get(i).Interface()
				if field.Message() != nil {
					items[i] = fieldsOf(value.List().Get(i).Message())
				}
			}
			out[name] = items
		case field.Message() != nil:
			out[name] = fieldsOf(value.Message())
		default:
			out[name] = value.Interface()
		}
	}
	return out
}
