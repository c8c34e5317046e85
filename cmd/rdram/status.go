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
	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

// statusJSON is the output of status --json. The fields of the cluster and the nodes are those of proto/node.proto.
type statusJSON struct {
	Cluster messageJSON   `json:"cluster"`
	Client  pathJSON      `json:"client"`
	Nodes   []messageJSON `json:"nodes"`
}

type pathJSON struct {
	Path          string   `json:"path"`
	OneSided      bool     `json:"one_sided"`
	UCXTransports []string `json:"ucx_transports"`
	Skipped       []string `json:"skipped"`
	Checked       bool     `json:"checked"`
	Encrypted     bool     `json:"encrypted"`
}

// messageJSON differs from protobuf's own JSON in that numbers stay numbers.
type messageJSON map[string]any

// report is a cluster's status, and this client's path to the node that gave it.
type report struct {
	*proto.StatusResponse
	path client.Path
}

func newStatus() *cobra.Command {
	var asJSON, watch, verbose bool
	command := &cobra.Command{
		Use:   "status",
		Short: "Show the cluster's health and its nodes",
		Long: "Show the cluster's health, its nodes, what is moving, and which keys are lost. It answers without\n" +
			"a quorum too. It exits with 0 only if the cluster is healthy.",
		Args: cobra.NoArgs,
	}
	conn := connectionFlags(command)
	command.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	command.Flags().BoolVarP(&watch, "watch", "w", false, "print again every second, until interrupted")
	command.Flags().BoolVarP(&verbose, "verbose", "v", false, "add each node's memory in detail, as is done for a single node")
	command.RunE = action(func(ctx context.Context, _ []string) error {
		show := func(r report) error { return printStatus(r, verbose) }
		if asJSON {
			show = printStatusJSON
		}
		if watch {
			return watchStatus(ctx, conn, show, isTerminal(os.Stdout) && !asJSON)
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

func askStatus(ctx context.Context, conn *connection) (r report, err error) {
	answers := make(chan report, 1)
	if err := conn.with(ctx, func(ctx context.Context, store *client.Client) error {
		status, err := control.Status(ctx, store.Path().Address)
		answers <- report{status, store.Path()}
		return err
	}); errors.Is(err, kvstore.ErrFull) {
		return askWithoutSession(ctx, conn, err)
	} else if err != nil {
		return r, err
	}
	return <-answers, nil
}

// askWithoutSession is for a node that has no room for one.
func askWithoutSession(ctx context.Context, conn *connection, refusal error) (r report, err error) {
	if ctx, err = conn.identify(ctx); err != nil {
		return r, err
	}
	addresses, err := parse.Addresses(conn.addresses)
	for _, address := range addresses {
		if r.StatusResponse, err = control.Status(ctx, address); err == nil {
			r.path = client.Path{Address: address, Name: "grpc", Skipped: []string{"a session: " + refusal.Error()}}
			break
		}
	}
	return r, err
}

// watchStatus outlasts the node that it asks, by also asking those that it has heard of.
func watchStatus(ctx context.Context, conn *connection, show func(report) error, redraw bool) error {
	for given := conn.addresses; ; {
		r, err := askStatus(ctx, conn)
		if ctx.Err() != nil {
			return nil
		} else if errors.As(err, new(usageError)) {
			return err
		} else if redraw {
			fmt.Print("\x1b[H\x1b[2J")
		}
		if err != nil {
			fmt.Fprintln(os.Stderr, "rdram:", escapeControls(err.Error()))
		} else if err := show(r); err != nil {
			return err
		} else {
			conn.addresses = given
			for _, node := range r.GetNodes() {
				conn.addresses += "," + node.GetAddress()
			}
		}
		select {
		case <-time.After(time.Second):
		case <-ctx.Done():
			return nil
		}
	}
}

func printStatusJSON(status report) error {
	path := status.path
	out := statusJSON{
		Cluster: fieldsOf(status.GetCluster().ProtoReflect()),
		Client:  pathJSON{path.Name, path.OneSided, append([]string{}, path.UCXTransports...), append([]string{}, path.Skipped...), path.Checked, path.Encrypted},
	}
	for _, node := range status.GetNodes() {
		out.Nodes = append(out.Nodes, fieldsOf(node.ProtoReflect()))
	}
	return printJSON(os.Stdout, out)
}

// fieldsOf returns every field of a message, zero ones too.
func fieldsOf(message protoreflect.Message) messageJSON {
	out := messageJSON{}
	for i, fields := 0, message.Descriptor().Fields(); i < fields.Len(); i++ {
		field := fields.Get(i)
		switch name, value := string(field.Name()), message.Get(field); {
		case field.IsList():
			items := make([]any, value.List().Len())
			for i := range items {
				if items[i] = value.List().Get(i).Interface(); field.Message() != nil {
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
