package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/control"
	"github.com/remotedram/remotedram/proto"
)

// statusJSON is the output of status --json. The nodes' fields are those of proto/node.proto.
type statusJSON struct {
	Client pathJSON   `json:"client"`
	Nodes  []nodeJSON `json:"nodes"`
}

type pathJSON struct {
	Path          string   `json:"path"`
	OneSided      bool     `json:"one_sided"`
	UCXTransports []string `json:"ucx_transports"`
	Skipped       []string `json:"skipped"`
}

// nodeJSON differs from protobuf's own JSON in that numbers stay numbers.
type nodeJSON map[string]any

func newStatus() *cobra.Command {
	var asJSON bool
	command := &cobra.Command{
		Use:   "status",
		Short: "Show a node's memory, and the path that this client takes to it",
		Args:  cobra.NoArgs,
	}
	conn := connectionFlags(command)
	command.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	command.RunE = action(func(ctx context.Context, _ []string) error {
		return conn.with(ctx, func(ctx context.Context, store *client.Client) error {
			path := store.Path()
			status, err := control.Status(ctx, path.Address)
			if err != nil {
				return err
			}
			if asJSON {
				return printStatusJSON(path, status)
			}
			return printStatus(path, status)
		})
	})
	return command
}

func printStatusJSON(path client.Path, status *proto.StatusResponse) error {
	out := statusJSON{Client: pathJSON{path.Name, path.OneSided, append([]string{}, path.UCXTransports...), append([]string{}, path.Skipped...)}}
	for _, node := range status.GetNodes() {
		out.Nodes = append(out.Nodes, fieldsOf(node.ProtoReflect()))
	}
	return printJSON(os.Stdout, out)
}

// fieldsOf returns every field of a message, zero ones too.
func fieldsOf(message protoreflect.Message) nodeJSON {
	out := nodeJSON{}
	for i, fields := 0, message.Descriptor().Fields(); i < fields.Len(); i++ {
		field := fields.Get(i)
		switch name, value := string(field.Name()), message.Get(field); {
		case field.IsList():
			items := make([]any, value.List().Len())
			for i := range items {
				items[i] = value.List().Get(i).Interface()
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

func printStatus(path client.Path, status *proto.StatusResponse) error {
	var text strings.Builder
	row := func(name, format string, args ...any) {
		fmt.Fprintf(&text, "%-12s %s\n", name, fmt.Sprintf(format, args...))
	}
	size := humanize.IBytes
	for _, node := range status.GetNodes() {
		memory, pool := node.GetMemory(), node.GetPool()
		pinned, devices := "pinned", "none"
		if !memory.GetPinned() {
			pinned = "not pinned"
		}
		if len(node.GetRdmaDevices()) > 0 {
			devices = strings.Join(node.GetRdmaDevices(), ", ")
		}
		row("node", "%s, version %s, up %v", node.GetAddress(), node.GetVersion(), time.Duration(node.GetUptimeSeconds())*time.Second)
		row("keys", "%s, %s with their values", humanize.Comma(int64(node.GetKeys())), size(pool.GetPayloadBytes()))
		if node.GetUnindexedKeys() > 0 {
			row("", "%d are outside the index, so their gets need the node", node.GetUnindexedKeys())
		}
		row("memory", "%s: %s used, %s free, %s index", size(memory.GetTotalBytes()), size(pool.GetUsedBytes()),
			size(pool.GetCapacityBytes()-pool.GetUsedBytes()), size(memory.GetIndexBytes()))
		row("pages", "%s, %s huge, NUMA %s, regions: %d", pinned, size(memory.GetHugePageBytes()), memory.GetNuma(), memory.GetRegions())
		row("held", "%s for clients, %s of it quarantined", size(pool.GetHeldBytes()), size(pool.GetQuarantinedBytes()))
		row("compaction", "%d runs, %s moved", pool.GetCompactions(), size(pool.GetMovedBytes()))
		row("sessions", "%d", node.GetSessions())
		row("paths", "%s; RDMA devices: %s", strings.Join(node.GetPaths(), ", "), devices)
	}
	row("this client", "%v", path)
	for _, reason := range path.Skipped {
		row("", "skipped %s", reason)
	}
	_, err := io.WriteString(escapingWriter{os.Stdout}, text.String())
	return err
}
