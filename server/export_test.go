package server

import "github.com/cockroachdb/pebble/v2/vfs"

// OnFiles returns the config with its data folder on another file system.
func (c Config) OnFiles(files vfs.FS) Config {
	c.files = files
	return c
}

// Methods returns every RPC that the node serves, and whether the guard has a rule for it.
func (n *Node) Methods() map[string]bool {
	methods := map[string]bool{}
	for service, info := range n.grpc.GetServiceInfo() {
		for _, method := range info.Methods {
			name := "/" + service + "/" + method.Name
			_, methods[name] = rules[name]
		}
	}
	return methods
}
