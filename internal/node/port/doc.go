// Package port accepts the connections on a node's one port, bounds their number, and routes each to the server for its
// protocol. It reads only as much of a connection as it needs for that.
//
// A connection passes three steps:
//
//  1. [Limit] closes it at once if the node has too many connections (listen.go).
//  2. The [Lobby] counts it until something else, such as a session, accounts for its descriptor (lobby.go).
//  3. [Demux] ends its TLS, if it has any, and gives it to gRPC, HTTP, the tcp path or membership by its first byte
//     (demux.go).
//
// The lock order is Conn.mu, then Lobby.mu. The charge of [Conn.Promote] runs under Conn.mu.
package port
