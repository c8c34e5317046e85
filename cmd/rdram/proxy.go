package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/grpc"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/base/parse"
	"github.com/remotedram/remotedram/internal/gateway/access"
	"github.com/remotedram/remotedram/internal/gateway/tensorstore"
	"github.com/remotedram/remotedram/proto/tsgrpc"
)

// newProxy returns `rdram proxy`, which runs the TensorStore gateway on a client with the user's credentials. Whoever
// reaches the proxy acts as that user, so it listens only on loopback and checks the user of each connection.
func newProxy() *cobra.Command {
	var address string
	var allowed []string
	command := &cobra.Command{
		Use:   "proxy",
		Short: "Serve stock TensorStore on loopback, with your credentials",
		Long: "Serve stock TensorStore, which cannot send credentials, on this host's loopback. It prints\n" +
			"\"ready HOST:PORT\", the address to give to TensorStore, and serves only your own user and root.",
		Example: "  RDRAM_TOKEN_FILE=~/vision.token rdram proxy --addr node1 --tls-ca ca.pem",
		Args:    cobra.NoArgs,
	}
	conn := connectionFlags(command)
	_ = command.Flags().MarkHidden("timeout")
	flagOf(command, &address, parse.Address, "listen", "address", "127.0.0.1:7401", "a loopback address to serve on; port 0 picks a free one")
	listFlag(command, &allowed, "allow-users", "other users of this host who may act with your credentials, or any")
	command.RunE = action(func(ctx context.Context, _ []string) error {
		users, err := auth.FindUsers(allowed)
		if err != nil {
			return usageError{fmt.Errorf("%w; see --allow-users", err)}
		}
		listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
		if err != nil {
			return err
		}
		defer listener.Close()
		if !listener.Addr().(*net.TCPAddr).IP.IsLoopback() {
			return usageError{errors.New("a proxy lets its callers use your credentials, so it listens only on loopback")}
		}
		conn.timeout = 0 // an RDRAM_TIMEOUT that is meant for short commands must not stop the proxy
		return conn.with(ctx, func(ctx context.Context, store *client.Client) error {
			restricted, checkUser := users.Restrict(listener, "proxy")
			server := grpc.NewServer(append(tensorstore.ServerOptions(), checkUser)...)
			cluster := access.Cluster{Connect: func(context.Context) (*client.Client, error) { return store, nil }, Callers: ownUser{}}
			// TensorStore has this host's clock, so there is no skew.
			tsgrpc.RegisterKvStoreServiceServer(server, tensorstore.NewService(cluster, time.Nanosecond))
			defer context.AfterFunc(ctx, server.Stop)()
			fmt.Println("ready", listener.Addr())
			return server.Serve(restricted)
		})
	})
	return command
}

// ownUser is the identity of every caller of a proxy. The proxy checks and counts nothing itself, because the nodes
// apply the limits of the user's token to each request that it passes on.
type ownUser struct{}

func (ownUser) Grant(context.Context) *auth.Grant  { return auth.Anyone }
func (ownUser) ReportUsage(context.Context, int64) {}
