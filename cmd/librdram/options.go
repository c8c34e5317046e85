package main

// #include <stdlib.h>
import "C"

import (
	"log/slog"
	"strconv"
	"strings"
	"sync"
	"unsafe"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/base/parse"
)

// getenv reads C's environment. Go's own copy lacks whatever the program has set since it loaded the library.
func getenv(name string) string {
	variable := C.CString(name)
	defer C.free(unsafe.Pointer(variable))
	return C.GoString(C.getenv(variable))
}

// stringAt returns element i of a C array of strings.
func stringAt(array **C.char, i int) *C.char { return unsafe.Slice(array, i+1)[i] }

// parseOptions parses the options of rdram_connect. array is nil, or ends with a NULL.
func parseOptions(array **C.char) (opts []client.Option, c auth.Credentials, err error) {
	// These two tables have the options that only set a text or a boolean. The others each have a case below.
	texts := map[string]*string{"token": &c.Token, "token_file": &c.TokenFile, "tls_ca": &c.CAFile, "client_cert": &c.CertFile, "client_key": &c.KeyFile}
	gaudiOrder, hostMemory := true, false
	switches := map[string]*bool{"require_encryption": &c.RequireEncryption, "plain_token": &c.PlainToken, "gaudi_order": &gaudiOrder, "host_memory": &hostMemory}
	for i := 0; array != nil && stringAt(array, i) != nil; i++ {
		name, value, hasValue := strings.Cut(C.GoString(stringAt(array, i)), "=")
		name = strings.TrimSpace(name)
		switch {
		case !hasValue:
			// The error must not quote the option, which may be a bare token.
			return nil, c, invalid("option %d is not NAME=VALUE", i+1)
		case name == "transport":
			opts = append(opts, client.WithTransport(value))
		case name == "devices":
			opts = append(opts, client.WithDevices(parse.List(value)...))
		case name == "ucx_transports":
			opts = append(opts, client.WithUCXTransports(parse.List(value)...))
		case name == "ucx_workers":
			count, err := strconv.Atoi(strings.TrimSpace(value))
			if err != nil || count < 1 {
				return nil, c, invalid("option ucx_workers: %q is not a whole number above 0", value)
			}
			opts = append(opts, client.WithUCXWorkers(count))
		case texts[name] != nil:
			*texts[name] = value
		case switches[name] != nil:
			*switches[name], err = parse.Switch(value)
			if err != nil {
				return nil, c, invalid("option %s: %v", name, err)
			}
		default:
			return nil, c, invalid("option %q is not transport, devices or another that rdram.h names", name)
		}
	}
	if !gaudiOrder {
		opts = append(opts, client.WithoutGaudiOrder())
	}
	if hostMemory {
		opts = append(opts, client.WithHostMemory())
	}
	return opts, c, nil
}

// setUpLog applies RDRAM_LOG_LEVEL, at the first rdram_connect.
var setUpLog = sync.OnceFunc(func() {
	if strings.EqualFold(strings.TrimSpace(getenv("RDRAM_LOG_LEVEL")), "debug") {
		slog.SetLogLoggerLevel(slog.LevelDebug)
	}
})
