"""The messages and enums of rouse.proto. generate.py writes this file; do not edit it."""

from __future__ import annotations

import base64
from typing import TYPE_CHECKING

from google.protobuf import descriptor_pool

# A pool of its own cannot clash with another copy of rouse.proto in the process.
DESCRIPTOR = descriptor_pool.DescriptorPool().AddSerializedFile(
    base64.b64decode(
        "Cgtyb3VzZS5wcm90bxIFcm91c2UidAoKQ2FsbEhlYWRlchIXCgdjYWxsX2lkGAEgASgEUgZjYWxsSWQSFgoGbWV0"
        "aG9kGAIgASgJUgZtZXRob2QSHQoKdGltZW91dF9tcxgDIAEoBFIJdGltZW91dE1zEhYKBmNhbmNlbBgEIAEoCFIG"
        "Y2FuY2VsImEKC1JlcGx5SGVhZGVyEhcKB2NhbGxfaWQYASABKARSBmNhbGxJZBIfCgRjb2RlGAIgASgOMgsucm91"
        "c2UuQ29kZVIEY29kZRIYCgdtZXNzYWdlGAMgASgJUgdtZXNzYWdlIjoKCUxvZ2l0QmlhcxIZCgh0b2tlbl9pZBgB"
        "IAEoBVIHdG9rZW5JZBISCgRiaWFzGAIgASgCUgRiaWFzIpoHCg5TYW1wbGluZ1BhcmFtcxIgCgt0ZW1wZXJhdHVy"
        "ZRgBIAEoAlILdGVtcGVyYXR1cmUSEwoFdG9wX2sYAiABKAVSBHRvcEsSEwoFdG9wX3AYAyABKAJSBHRvcFASEwoF"
        "bWluX3AYBCABKAJSBG1pblASKQoQcHJlc2VuY2VfcGVuYWx0eRgFIAEoAlIPcHJlc2VuY2VQZW5hbHR5EisKEWZy"
        "ZXF1ZW5jeV9wZW5hbHR5GAYgASgCUhBmcmVxdWVuY3lQZW5hbHR5Ei0KEnJlcGV0aXRpb25fcGVuYWx0eRgHIAEo"
        "AlIRcmVwZXRpdGlvblBlbmFsdHkSEgoEc2VlZBgIIAEoA1IEc2VlZBIvCgpsb2dpdF9iaWFzGAkgAygLMhAucm91"
        "c2UuTG9naXRCaWFzUglsb2dpdEJpYXMSLgoRYWxsb3dlZF90b2tlbl9pZHMYCiADKAVCAhABUg9hbGxvd2VkVG9r"
        "ZW5JZHMSHQoKbWluX3Rva2VucxgLIAEoBVIJbWluVG9rZW5zEh0KCm1heF90b2tlbnMYDCABKAVSCW1heFRva2Vu"
        "cxIoCg5zdG9wX3Rva2VuX2lkcxgNIAMoBUICEAFSDHN0b3BUb2tlbklkcxISCgRzdG9wGA4gAygMUgRzdG9wEh0K"
        "Cmlnbm9yZV9lb3MYDyABKAhSCWlnbm9yZUVvcxIPCgFuGBAgASgFOgExUgFuEhoKCGxvZ3Byb2JzGBEgASgFUghs"
        "b2dwcm9icxInCg9wcm9tcHRfbG9ncHJvYnMYEiABKAVSDnByb21wdExvZ3Byb2JzEjgKDWxvZ3Byb2JzX21vZGUY"
        "EyABKA4yEy5yb3VzZS5Mb2dwcm9ic01vZGVSDGxvZ3Byb2JzTW9kZRI6ChppbmNsdWRlX3N0b3Bfc3RyX2luX291"
        "dHB1dBgUIAEoCFIWaW5jbHVkZVN0b3BTdHJJbk91dHB1dBI0ChNza2lwX3NwZWNpYWxfdG9rZW5zGBUgASgIOgR0"
        "cnVlUhFza2lwU3BlY2lhbFRva2VucxIbCgliYWRfd29yZHMYFiADKAxSCGJhZFdvcmRzEjIKFXJldHVybl9yb3V0"
        "ZWRfZXhwZXJ0cxgXIAEoCFITcmV0dXJuUm91dGVkRXhwZXJ0cxI9Chtyb3V0ZWRfZXhwZXJ0c19wcm9tcHRfc3Rh"
        "cnQYGCABKAVSGHJvdXRlZEV4cGVydHNQcm9tcHRTdGFydCKvAgoPR2VuZXJhdGVSZXF1ZXN0EhYKBnByb21wdBgB"
        "IAEoDFIGcHJvbXB0EiwKEHByb21wdF90b2tlbl9pZHMYAiADKAVCAhABUg5wcm9tcHRUb2tlbklkcxIxCghzYW1w"
        "bGluZxgDIAEoCzIVLnJvdXNlLlNhbXBsaW5nUGFyYW1zUghzYW1wbGluZxIyChJhZGRfc3BlY2lhbF90b2tlbnMY"
        "BCABKAg6BHRydWVSEGFkZFNwZWNpYWxUb2tlbnMSHQoKY2FjaGVfc2FsdBgFIAEoDFIJY2FjaGVTYWx0EhoKCHBy"
        "aW9yaXR5GAYgASgFUghwcmlvcml0eRI0ChZ0cnVuY2F0ZV9wcm9tcHRfdG9rZW5zGAcgASgFUhR0cnVuY2F0ZVBy"
        "b21wdFRva2VucyJMCghUb29sQ2FsbBIOCgJpZBgBIAEoCVICaWQSEgoEbmFtZRgCIAEoDFIEbmFtZRIcCglhcmd1"
        "bWVudHMYAyABKAxSCWFyZ3VtZW50cyK/AQoLQ2hhdE1lc3NhZ2USEgoEcm9sZRgBIAEoCVIEcm9sZRIYCgdjb250"
        "ZW50GAIgASgMUgdjb250ZW50EhwKCXJlYXNvbmluZxgDIAEoDFIJcmVhc29uaW5nEi4KCnRvb2xfY2FsbHMYBCAD"
        "KAsyDy5yb3VzZS5Ub29sQ2FsbFIJdG9vbENhbGxzEiAKDHRvb2xfY2FsbF9pZBgFIAEoCVIKdG9vbENhbGxJZBIS"
        "CgRuYW1lGAYgASgMUgRuYW1lIpoECgtDaGF0UmVxdWVzdBIuCghtZXNzYWdlcxgBIAMoCzISLnJvdXNlLkNoYXRN"
        "ZXNzYWdlUghtZXNzYWdlcxIUCgV0b29scxgCIAMoDFIFdG9vbHMSMQoIc2FtcGxpbmcYAyABKAsyFS5yb3VzZS5T"
        "YW1wbGluZ1BhcmFtc1IIc2FtcGxpbmcSLAoSYWRkX3NwZWNpYWxfdG9rZW5zGAQgASgIUhBhZGRTcGVjaWFsVG9r"
        "ZW5zEh0KCmNhY2hlX3NhbHQYBSABKAxSCWNhY2hlU2FsdBIaCghwcmlvcml0eRgGIAEoBVIIcHJpb3JpdHkSNAoW"
        "dHJ1bmNhdGVfcHJvbXB0X3Rva2VucxgHIAEoBVIUdHJ1bmNhdGVQcm9tcHRUb2tlbnMSMAoUY2hhdF90ZW1wbGF0"
        "ZV9rd2FyZ3MYCCABKAxSEmNoYXRUZW1wbGF0ZUt3YXJncxIyChVhZGRfZ2VuZXJhdGlvbl9wcm9tcHQYCSABKAhS"
        "E2FkZEdlbmVyYXRpb25Qcm9tcHQSNAoWY29udGludWVfZmluYWxfbWVzc2FnZRgKIAEoCFIUY29udGludWVGaW5h"
        "bE1lc3NhZ2USLgoQcGFyc2VfdG9vbF9jYWxscxgLIAEoCDoEdHJ1ZVIOcGFyc2VUb29sQ2FsbHMSJwoPc3BsaXRf"
        "cmVhc29uaW5nGAwgASgIUg5zcGxpdFJlYXNvbmluZyKnAQoNVG9rZW5Mb2dwcm9icxIZCgh0b2tlbl9pZBgBIAEo"
        "BVIHdG9rZW5JZBIYCgdsb2dwcm9iGAIgASgCUgdsb2dwcm9iEhIKBHJhbmsYAyABKA1SBHJhbmsSJgoNdG9wX3Rv"
        "a2VuX2lkcxgEIAMoBUICEAFSC3RvcFRva2VuSWRzEiUKDHRvcF9sb2dwcm9icxgFIAMoAkICEAFSC3RvcExvZ3By"
        "b2JzIv4CCgtTYW1wbGVEZWx0YRIUCgVpbmRleBgBIAEoDVIFaW5kZXgSHwoJdG9rZW5faWRzGAIgAygFQgIQAVII"
        "dG9rZW5JZHMSEgoEdGV4dBgDIAEoDFIEdGV4dBIwCghsb2dwcm9icxgEIAMoCzIULnJvdXNlLlRva2VuTG9ncHJv"
        "YnNSCGxvZ3Byb2JzEjgKDWZpbmlzaF9yZWFzb24YBSABKA4yEy5yb3VzZS5GaW5pc2hSZWFzb25SDGZpbmlzaFJl"
        "YXNvbhIiCg1zdG9wX3Rva2VuX2lkGAYgASgFUgtzdG9wVG9rZW5JZBIfCgtzdG9wX3N0cmluZxgHIAEoDFIKc3Rv"
        "cFN0cmluZxIcCglyZWFzb25pbmcYCCABKAxSCXJlYXNvbmluZxIuCgp0b29sX2NhbGxzGAkgAygLMg8ucm91c2Uu"
        "VG9vbENhbGxSCXRvb2xDYWxscxIlCg5yb3V0ZWRfZXhwZXJ0cxgKIAEoDFINcm91dGVkRXhwZXJ0cyJ+CgVVc2Fn"
        "ZRIjCg1wcm9tcHRfdG9rZW5zGAEgASgNUgxwcm9tcHRUb2tlbnMSIwoNY2FjaGVkX3Rva2VucxgCIAEoDVIMY2Fj"
        "aGVkVG9rZW5zEisKEWNvbXBsZXRpb25fdG9rZW5zGAMgASgNUhBjb21wbGV0aW9uVG9rZW5zIqkCCg1HZW5lcmF0"
        "ZVJlcGx5EiwKEHByb21wdF90b2tlbl9pZHMYASADKAVCAhABUg5wcm9tcHRUb2tlbklkcxI9Cg9wcm9tcHRfbG9n"
        "cHJvYnMYAiADKAsyFC5yb3VzZS5Ub2tlbkxvZ3Byb2JzUg5wcm9tcHRMb2dwcm9icxIsCgdzYW1wbGVzGAMgAygL"
        "MhIucm91c2UuU2FtcGxlRGVsdGFSB3NhbXBsZXMSIgoFdXNhZ2UYBCABKAsyDC5yb3VzZS5Vc2FnZVIFdXNhZ2US"
        "JQoOd2VpZ2h0X3ZlcnNpb24YBSABKAlSDXdlaWdodFZlcnNpb24SMgoVcHJvbXB0X3JvdXRlZF9leHBlcnRzGAYg"
        "ASgMUhNwcm9tcHRSb3V0ZWRFeHBlcnRzIlkKD1Rva2VuaXplUmVxdWVzdBISCgR0ZXh0GAEgASgMUgR0ZXh0EjIK"
        "EmFkZF9zcGVjaWFsX3Rva2VucxgCIAEoCDoEdHJ1ZVIQYWRkU3BlY2lhbFRva2VucyIwCg1Ub2tlbml6ZVJlcGx5"
        "Eh8KCXRva2VuX2lkcxgBIAMoBUICEAFSCHRva2VuSWRzImQKEURldG9rZW5pemVSZXF1ZXN0Eh8KCXRva2VuX2lk"
        "cxgBIAMoBUICEAFSCHRva2VuSWRzEi4KE3NraXBfc3BlY2lhbF90b2tlbnMYAiABKAhSEXNraXBTcGVjaWFsVG9r"
        "ZW5zIiUKD0RldG9rZW5pemVSZXBseRISCgR0ZXh0GAEgASgMUgR0ZXh0Ig8KDVN0YXR1c1JlcXVlc3QivgEKBFJh"
        "bmsSEgoEcmFuaxgBIAEoDVIEcmFuaxISCgRob3N0GAIgASgJUgRob3N0EhAKA3BpZBgDIAEoDVIDcGlkEhYKBmRl"
        "dmljZRgEIAEoCVIGZGV2aWNlEiAKC2Rlc2NyaXB0aW9uGAUgASgJUgtkZXNjcmlwdGlvbhIhCgx3ZWlnaHRfYnl0"
        "ZXMYBiABKARSC3dlaWdodEJ5dGVzEh8KC2NhY2hlX2J5dGVzGAcgASgEUgpjYWNoZUJ5dGVzIv8GCgtTdGF0dXNS"
        "ZXBseRIiCgVzdGF0ZRgBIAEoDjIMLnJvdXNlLlN0YXRlUgVzdGF0ZRIYCgd2ZXJzaW9uGAIgASgJUgd2ZXJzaW9u"
        "EhQKBW1vZGVsGAMgASgJUgVtb2RlbBIQCgNwaWQYBCABKA1SA3BpZBInCg93b3JrZXJfZW5kcG9pbnQYBSABKAlS"
        "DndvcmtlckVuZHBvaW50EiEKBXJhbmtzGAYgAygLMgsucm91c2UuUmFua1IFcmFua3MSFAoFZHR5cGUYByABKAlS"
        "BWR0eXBlEh0KCnZvY2FiX3NpemUYCCABKA1SCXZvY2FiU2l6ZRIiCg1tYXhfbW9kZWxfbGVuGAkgASgNUgttYXhN"
        "b2RlbExlbhIdCgpibG9ja19zaXplGAogASgNUglibG9ja1NpemUSIQoMdG90YWxfYmxvY2tzGAsgASgNUgt0b3Rh"
        "bEJsb2NrcxIfCgt1c2VkX2Jsb2NrcxgMIAEoDVIKdXNlZEJsb2NrcxIYCgdydW5uaW5nGA0gASgNUgdydW5uaW5n"
        "EhgKB3dhaXRpbmcYDiABKA1SB3dhaXRpbmcSFAoFc3RlcHMYDyABKARSBXN0ZXBzEiMKDXByb21wdF90b2tlbnMY"
        "ECABKARSDHByb21wdFRva2VucxIjCg1jYWNoZWRfdG9rZW5zGBEgASgEUgxjYWNoZWRUb2tlbnMSKQoQZ2VuZXJh"
        "dGVkX3Rva2VucxgSIAEoBFIPZ2VuZXJhdGVkVG9rZW5zEiAKC3ByZWVtcHRpb25zGBMgASgEUgtwcmVlbXB0aW9u"
        "cxIZCghodHRwX3VybBgUIAEoCVIHaHR0cFVybBIuCglsaWZlY3ljbGUYFSABKAsyEC5yb3VzZS5MaWZlY3ljbGVS"
        "CWxpZmVjeWNsZRIuChN0b3RhbF9zdGF0ZV9yZWNvcmRzGBYgASgNUhF0b3RhbFN0YXRlUmVjb3JkcxIsChJ1c2Vk"
        "X3N0YXRlX3JlY29yZHMYFyABKA1SEHVzZWRTdGF0ZVJlY29yZHMSJwoPc3RhdGVfc25hcHNob3RzGBggASgNUg5z"
        "dGF0ZVNuYXBzaG90cxIjCg1leHBlcnRfbGF5ZXJzGBkgASgNUgxleHBlcnRMYXllcnMSKgoRZXhwZXJ0c19wZXJf"
        "dG9rZW4YGiABKA1SD2V4cGVydHNQZXJUb2tlbiIjCg9TaHV0ZG93blJlcXVlc3QSEAoDbm93GAEgASgIUgNub3ci"
        "DwoNU2h1dGRvd25SZXBseSLfAgoJTGlmZWN5Y2xlEhYKBnBhdXNlZBgBIAEoCFIGcGF1c2VkEioKB3dlaWdodHMY"
        "AiABKA4yEC5yb3VzZS5SZXNpZGVuY2VSB3dlaWdodHMSKwoIa3ZfY2FjaGUYAyABKA4yEC5yb3VzZS5SZXNpZGVu"
        "Y2VSB2t2Q2FjaGUSJwoPbWlzc2luZ190ZW5zb3JzGAQgASgNUg5taXNzaW5nVGVuc29ycxIlCg53ZWlnaHRfdmVy"
        "c2lvbhgFIAEoCVINd2VpZ2h0VmVyc2lvbhIYCgd1cGRhdGVzGAYgASgEUgd1cGRhdGVzEhoKCHVwZGF0aW5nGAcg"
        "ASgIUgh1cGRhdGluZxIfCgtoYXNfdHJhaW5lchgIIAEoCFIKaGFzVHJhaW5lchIeCgpyZXN0YXJ0aW5nGAkgASgI"
        "UgpyZXN0YXJ0aW5nEhoKCHJlc3RhcnRzGAogASgEUghyZXN0YXJ0cyKxAQoKUmFua01lbW9yeRISCgRyYW5rGAEg"
        "ASgNUgRyYW5rEh8KC2ZyZWVkX2J5dGVzGAIgASgEUgpmcmVlZEJ5dGVzEicKD3JlbWFpbmluZ19ieXRlcxgDIAEo"
        "BFIOcmVtYWluaW5nQnl0ZXMSJwoPZ3JhcGhzX2NhcHR1cmVkGAQgASgNUg5ncmFwaHNDYXB0dXJlZBIcCglhZGRy"
        "ZXNzZXMYBSABKAZSCWFkZHJlc3NlcyI6CgxUZW5zb3JEaWdlc3QSEgoEbmFtZRgBIAEoCVIEbmFtZRIWCgZkaWdl"
        "c3QYAiABKAlSBmRpZ2VzdCL7AgoMQ29udHJvbFJlcGx5Ei4KCWxpZmVjeWNsZRgBIAEoCzIQLnJvdXNlLkxpZmVj"
        "eWNsZVIJbGlmZWN5Y2xlEhgKB2Fib3J0ZWQYAiABKA1SB2Fib3J0ZWQSJwoFcmFua3MYAyADKAsyES5yb3VzZS5S"
        "YW5rTWVtb3J5UgVyYW5rcxIfCgtmcmVlZF9ieXRlcxgEIAEoBFIKZnJlZWRCeXRlcxInCg9yZW1haW5pbmdfYnl0"
        "ZXMYBSABKARSDnJlbWFpbmluZ0J5dGVzEhsKCXVwZGF0ZV9pZBgGIAEoBFIIdXBkYXRlSWQSJwoPdGVuc29yc193"
        "cml0dGVuGAcgASgNUg50ZW5zb3JzV3JpdHRlbhIhCgx0ZW5zb3JzX2tlcHQYCCABKA1SC3RlbnNvcnNLZXB0Ei0K"
        "B3RlbnNvcnMYCSADKAsyEy5yb3VzZS5UZW5zb3JEaWdlc3RSB3RlbnNvcnMSFgoGZGlnZXN0GAogASgJUgZkaWdl"
        "c3QiaAoMUGF1c2VSZXF1ZXN0EjEKBG1vZGUYASABKA4yEC5yb3VzZS5QYXVzZU1vZGU6C1BBVVNFX0FCT1JUUgRt"
        "b2RlEiUKC2NsZWFyX2NhY2hlGAIgASgIOgR0cnVlUgpjbGVhckNhY2hlIg8KDVJlc3VtZVJlcXVlc3QifQoMU2xl"
        "ZXBSZXF1ZXN0EhcKBWxldmVsGAEgASgFOgExUgVsZXZlbBIxCgRtb2RlGAIgASgOMhAucm91c2UuUGF1c2VNb2Rl"
        "OgtQQVVTRV9BQk9SVFIEbW9kZRIhCgxrZWVwX3dlaWdodHMYAyABKAhSC2tlZXBXZWlnaHRzIiEKC1dha2VSZXF1"
        "ZXN0EhIKBHRhZ3MYASADKAlSBHRhZ3MiLwoMQWJvcnRSZXF1ZXN0Eh8KC3JlcXVlc3RfaWRzGAEgAygMUgpyZXF1"
        "ZXN0SWRzIk8KF1Jlc2V0UHJlZml4Q2FjaGVSZXF1ZXN0EjQKFnJlc2V0X3J1bm5pbmdfcmVxdWVzdHMYASABKAhS"
        "FHJlc2V0UnVubmluZ1JlcXVlc3RzIg8KDURpZ2VzdFJlcXVlc3QiZgoNUmVsb2FkUmVxdWVzdBIWCgZmb2xkZXIY"
        "ASABKAlSBmZvbGRlchIlCg53ZWlnaHRfdmVyc2lvbhgCIAEoCVINd2VpZ2h0VmVyc2lvbhIWCgZzdGlja3kYAyAB"
        "KAhSBnN0aWNreSJQCgpUZW5zb3JJbmZvEhIKBG5hbWUYASABKAlSBG5hbWUSFAoFZHR5cGUYAiABKAlSBWR0eXBl"
        "EhgKBXNoYXBlGAMgAygDQgIQAVIFc2hhcGUiXQoSQmVnaW5VcGRhdGVSZXF1ZXN0EisKB3RlbnNvcnMYASADKAsy"
        "ES5yb3VzZS5UZW5zb3JJbmZvUgd0ZW5zb3JzEhoKCGRldGFjaGVkGAIgASgIUghkZXRhY2hlZCJjCgVQaWVjZRIS"
        "CgRuYW1lGAEgASgJUgRuYW1lEhYKBm9mZnNldBgCIAEoBFIGb2Zmc2V0EhIKBHNpemUYAyABKARSBHNpemUSGgoI"
        "cG9zaXRpb24YBCABKARSCHBvc2l0aW9uIoABChNXcml0ZVRlbnNvcnNSZXF1ZXN0EhsKCXVwZGF0ZV9pZBgBIAEo"
        "BFIIdXBkYXRlSWQSJAoGcGllY2VzGAIgAygLMgwucm91c2UuUGllY2VSBnBpZWNlcxImCg9jdWRhX2lwY19oYW5k"
        "bGUYAyABKAxSDWN1ZGFJcGNIYW5kbGUisgIKEkpvaW5UcmFpbmVyUmVxdWVzdBIfCgtyYW5rX29mZnNldBgBIAEo"
        "DVIKcmFua09mZnNldBIdCgp3b3JsZF9zaXplGAIgASgNUgl3b3JsZFNpemUSJQoObWFzdGVyX2FkZHJlc3MYAyAB"
        "KAlSDW1hc3RlckFkZHJlc3MSHwoLbWFzdGVyX3BvcnQYBCABKA1SCm1hc3RlclBvcnQSJAoObmNjbF91bmlxdWVf"
        "aWQYBSABKAxSDG5jY2xVbmlxdWVJZBIyCgdwYWNraW5nGAYgASgOMg4ucm91c2UuUGFja2luZzoIVU5QQUNLRURS"
        "B3BhY2tpbmcSOgoTcGFja2VkX2J1ZmZlcl9ieXRlcxgHIAEoBDoKMTA3Mzc0MTgyNFIRcGFja2VkQnVmZmVyQnl0"
        "ZXMiFQoTTGVhdmVUcmFpbmVyUmVxdWVzdCLTAQoVUmVjZWl2ZVRlbnNvcnNSZXF1ZXN0EhsKCXVwZGF0ZV9pZBgB"
        "IAEoBFIIdXBkYXRlSWQSKwoHdGVuc29ycxgCIAMoCzIRLnJvdXNlLlRlbnNvckluZm9SB3RlbnNvcnMSFgoGc291"
        "cmNlGAMgASgNUgZzb3VyY2USKAoHcGFja2luZxgEIAEoDjIOLnJvdXNlLlBhY2tpbmdSB3BhY2tpbmcSLgoTcGFj"
        "a2VkX2J1ZmZlcl9ieXRlcxgFIAEoBFIRcGFja2VkQnVmZmVyQnl0ZXMiWQoTRmluaXNoVXBkYXRlUmVxdWVzdBIb"
        "Cgl1cGRhdGVfaWQYASABKARSCHVwZGF0ZUlkEiUKDndlaWdodF92ZXJzaW9uGAIgASgJUg13ZWlnaHRWZXJzaW9u"
        "IjsKEk5hbWVXZWlnaHRzUmVxdWVzdBIlCg53ZWlnaHRfdmVyc2lvbhgBIAEoCVINd2VpZ2h0VmVyc2lvbiIXChVE"
        "aXNjYXJkV2VpZ2h0c1JlcXVlc3QqtwIKBENvZGUSBgoCT0sQABINCglDQU5DRUxMRUQQARILCgdVTktOT1dOEAIS"
        "FAoQSU5WQUxJRF9BUkdVTUVOVBADEhUKEURFQURMSU5FX0VYQ0VFREVEEAQSDQoJTk9UX0ZPVU5EEAUSEgoOQUxS"
        "RUFEWV9FWElTVFMQBhIVChFQRVJNSVNTSU9OX0RFTklFRBAHEhYKElJFU09VUkNFX0VYSEFVU1RFRBAIEhcKE0ZB"
        "SUxFRF9QUkVDT05ESVRJT04QCRILCgdBQk9SVEVEEAoSEAoMT1VUX09GX1JBTkdFEAsSEQoNVU5JTVBMRU1FTlRF"
        "RBAMEgwKCElOVEVSTkFMEA0SDwoLVU5BVkFJTEFCTEUQDhINCglEQVRBX0xPU1MQDxITCg9VTkFVVEhFTlRJQ0FU"
        "RUQQECpMCgxMb2dwcm9ic01vZGUSBwoDUkFXEAESDQoJUFJPQ0VTU0VEEAISDgoKUkFXX0xPR0lUUxADEhQKEFBS"
        "T0NFU1NFRF9MT0dJVFMQBCo/CgxGaW5pc2hSZWFzb24SCAoEU1RPUBABEgoKBkxFTkdUSBACEg4KClRPT0xfQ0FM"
        "TFMQAxIJCgVBQk9SVBAEKjAKBVN0YXRlEgwKCFNUQVJUSU5HEAESCwoHU0VSVklORxACEgwKCFNUT1BQSU5HEAMq"
        "NAoJUmVzaWRlbmNlEgkKBUFXQUtFEAESDQoJT0ZGTE9BREVEEAISDQoJRElTQ0FSREVEEAMqPAoJUGF1c2VNb2Rl"
        "Eg8KC1BBVVNFX0FCT1JUEAESDgoKUEFVU0VfV0FJVBACEg4KClBBVVNFX0tFRVAQAypJCgdQYWNraW5nEgwKCFVO"
        "UEFDS0VEEAESEAoMUEFDS0VEX1BMQUlOEAISEgoOUEFDS0VEX0FMSUdORUQQAxIKCgZQQUNLRUQQBDLjAgoJSW5m"
        "ZXJlbmNlEjoKCEdlbmVyYXRlEhYucm91c2UuR2VuZXJhdGVSZXF1ZXN0GhQucm91c2UuR2VuZXJhdGVSZXBseTAB"
        "EjIKBENoYXQSEi5yb3VzZS5DaGF0UmVxdWVzdBoULnJvdXNlLkdlbmVyYXRlUmVwbHkwARI4CghUb2tlbml6ZRIW"
        "LnJvdXNlLlRva2VuaXplUmVxdWVzdBoULnJvdXNlLlRva2VuaXplUmVwbHkSPgoKRGV0b2tlbml6ZRIYLnJvdXNl"
        "LkRldG9rZW5pemVSZXF1ZXN0GhYucm91c2UuRGV0b2tlbml6ZVJlcGx5EjIKBlN0YXR1cxIULnJvdXNlLlN0YXR1"
        "c1JlcXVlc3QaEi5yb3VzZS5TdGF0dXNSZXBseRI4CghTaHV0ZG93bhIWLnJvdXNlLlNodXRkb3duUmVxdWVzdBoU"
        "LnJvdXNlLlNodXRkb3duUmVwbHkyxwcKB0NvbnRyb2wSMQoFUGF1c2USEy5yb3VzZS5QYXVzZVJlcXVlc3QaEy5y"
        "b3VzZS5Db250cm9sUmVwbHkSMwoGUmVzdW1lEhQucm91c2UuUmVzdW1lUmVxdWVzdBoTLnJvdXNlLkNvbnRyb2xS"
        "ZXBseRIxCgVTbGVlcBITLnJvdXNlLlNsZWVwUmVxdWVzdBoTLnJvdXNlLkNvbnRyb2xSZXBseRIvCgRXYWtlEhIu"
        "cm91c2UuV2FrZVJlcXVlc3QaEy5yb3VzZS5Db250cm9sUmVwbHkSMQoFQWJvcnQSEy5yb3VzZS5BYm9ydFJlcXVl"
        "c3QaEy5yb3VzZS5Db250cm9sUmVwbHkSRwoQUmVzZXRQcmVmaXhDYWNoZRIeLnJvdXNlLlJlc2V0UHJlZml4Q2Fj"
        "aGVSZXF1ZXN0GhMucm91c2UuQ29udHJvbFJlcGx5EjMKBkRpZ2VzdBIULnJvdXNlLkRpZ2VzdFJlcXVlc3QaEy5y"
        "b3VzZS5Db250cm9sUmVwbHkSMwoGUmVsb2FkEhQucm91c2UuUmVsb2FkUmVxdWVzdBoTLnJvdXNlLkNvbnRyb2xS"
        "ZXBseRI/CgtCZWdpblVwZGF0ZRIZLnJvdXNlLkJlZ2luVXBkYXRlUmVxdWVzdBoTLnJvdXNlLkNvbnRyb2xSZXBs"
        "eTABEj8KDFdyaXRlVGVuc29ycxIaLnJvdXNlLldyaXRlVGVuc29yc1JlcXVlc3QaEy5yb3VzZS5Db250cm9sUmVw"
        "bHkSQwoOUmVjZWl2ZVRlbnNvcnMSHC5yb3VzZS5SZWNlaXZlVGVuc29yc1JlcXVlc3QaEy5yb3VzZS5Db250cm9s"
        "UmVwbHkSPwoMRmluaXNoVXBkYXRlEhoucm91c2UuRmluaXNoVXBkYXRlUmVxdWVzdBoTLnJvdXNlLkNvbnRyb2xS"
        "ZXBseRI9CgtKb2luVHJhaW5lchIZLnJvdXNlLkpvaW5UcmFpbmVyUmVxdWVzdBoTLnJvdXNlLkNvbnRyb2xSZXBs"
        "eRI/CgxMZWF2ZVRyYWluZXISGi5yb3VzZS5MZWF2ZVRyYWluZXJSZXF1ZXN0GhMucm91c2UuQ29udHJvbFJlcGx5"
        "Ej0KC05hbWVXZWlnaHRzEhkucm91c2UuTmFtZVdlaWdodHNSZXF1ZXN0GhMucm91c2UuQ29udHJvbFJlcGx5EkMK"
        "DkRpc2NhcmRXZWlnaHRzEhwucm91c2UuRGlzY2FyZFdlaWdodHNSZXF1ZXN0GhMucm91c2UuQ29udHJvbFJlcGx5"
    )
)

if not TYPE_CHECKING:
    from google.protobuf.internal import builder

    builder.BuildMessageAndEnumDescriptors(DESCRIPTOR, globals())
    builder.BuildTopDescriptorsAndMessages(DESCRIPTOR, __name__, globals())
else:
    from collections.abc import Iterable, Mapping

    from google.protobuf.internal import containers
    from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper
    from google.protobuf.message import Message

    Code: EnumTypeWrapper
    OK: int
    CANCELLED: int
    UNKNOWN: int
    INVALID_ARGUMENT: int
    DEADLINE_EXCEEDED: int
    NOT_FOUND: int
    ALREADY_EXISTS: int
    PERMISSION_DENIED: int
    RESOURCE_EXHAUSTED: int
    FAILED_PRECONDITION: int
    ABORTED: int
    OUT_OF_RANGE: int
    UNIMPLEMENTED: int
    INTERNAL: int
    UNAVAILABLE: int
    DATA_LOSS: int
    UNAUTHENTICATED: int

    LogprobsMode: EnumTypeWrapper
    RAW: int
    PROCESSED: int
    RAW_LOGITS: int
    PROCESSED_LOGITS: int

    FinishReason: EnumTypeWrapper
    STOP: int
    LENGTH: int
    TOOL_CALLS: int
    ABORT: int

    State: EnumTypeWrapper
    STARTING: int
    SERVING: int
    STOPPING: int

    Residence: EnumTypeWrapper
    AWAKE: int
    OFFLOADED: int
    DISCARDED: int

    PauseMode: EnumTypeWrapper
    PAUSE_ABORT: int
    PAUSE_WAIT: int
    PAUSE_KEEP: int

    Packing: EnumTypeWrapper
    UNPACKED: int
    PACKED_PLAIN: int
    PACKED_ALIGNED: int
    PACKED: int

    class CallHeader(Message):
        call_id: int
        method: str
        timeout_ms: int
        cancel: bool

        def __init__(
            self,
            *,
            call_id: int | None = None,
            method: str | None = None,
            timeout_ms: int | None = None,
            cancel: bool | None = None,
        ) -> None: ...

    class ReplyHeader(Message):
        call_id: int
        code: int
        message: str

        def __init__(
            self,
            *,
            call_id: int | None = None,
            code: int | str | None = None,
            message: str | None = None,
        ) -> None: ...

    class LogitBias(Message):
        token_id: int
        bias: float

        def __init__(
            self,
            *,
            token_id: int | None = None,
            bias: float | None = None,
        ) -> None: ...

    class SamplingParams(Message):
        temperature: float
        top_k: int
        top_p: float
        min_p: float
        presence_penalty: float
        frequency_penalty: float
        repetition_penalty: float
        seed: int
        logit_bias: containers.RepeatedCompositeFieldContainer[LogitBias]
        allowed_token_ids: containers.RepeatedScalarFieldContainer[int]
        min_tokens: int
        max_tokens: int
        stop_token_ids: containers.RepeatedScalarFieldContainer[int]
        stop: containers.RepeatedScalarFieldContainer[bytes]
        ignore_eos: bool
        n: int
        logprobs: int
        prompt_logprobs: int
        logprobs_mode: int
        include_stop_str_in_output: bool
        skip_special_tokens: bool
        bad_words: containers.RepeatedScalarFieldContainer[bytes]
        return_routed_experts: bool
        routed_experts_prompt_start: int

        def __init__(
            self,
            *,
            temperature: float | None = None,
            top_k: int | None = None,
            top_p: float | None = None,
            min_p: float | None = None,
            presence_penalty: float | None = None,
            frequency_penalty: float | None = None,
            repetition_penalty: float | None = None,
            seed: int | None = None,
            logit_bias: Iterable[LogitBias | Mapping[str, object]] | None = None,
            allowed_token_ids: Iterable[int] | None = None,
            min_tokens: int | None = None,
            max_tokens: int | None = None,
            stop_token_ids: Iterable[int] | None = None,
            stop: Iterable[bytes] | None = None,
            ignore_eos: bool | None = None,
            n: int | None = None,
            logprobs: int | None = None,
            prompt_logprobs: int | None = None,
            logprobs_mode: int | str | None = None,
            include_stop_str_in_output: bool | None = None,
            skip_special_tokens: bool | None = None,
            bad_words: Iterable[bytes] | None = None,
            return_routed_experts: bool | None = None,
            routed_experts_prompt_start: int | None = None,
        ) -> None: ...

    class GenerateRequest(Message):
        prompt: bytes
        prompt_token_ids: containers.RepeatedScalarFieldContainer[int]
        sampling: SamplingParams
        add_special_tokens: bool
        cache_salt: bytes
        priority: int
        truncate_prompt_tokens: int

        def __init__(
            self,
            *,
            prompt: bytes | None = None,
            prompt_token_ids: Iterable[int] | None = None,
            sampling: SamplingParams | Mapping[str, object] | None = None,
            add_special_tokens: bool | None = None,
            cache_salt: bytes | None = None,
            priority: int | None = None,
            truncate_prompt_tokens: int | None = None,
        ) -> None: ...

    class ToolCall(Message):
        id: str
        name: bytes
        arguments: bytes

        def __init__(
            self,
            *,
            id: str | None = None,
            name: bytes | None = None,
            arguments: bytes | None = None,
        ) -> None: ...

    class ChatMessage(Message):
        role: str
        content: bytes
        reasoning: bytes
        tool_calls: containers.RepeatedCompositeFieldContainer[ToolCall]
        tool_call_id: str
        name: bytes

        def __init__(
            self,
            *,
            role: str | None = None,
            content: bytes | None = None,
            reasoning: bytes | None = None,
            tool_calls: Iterable[ToolCall | Mapping[str, object]] | None = None,
            tool_call_id: str | None = None,
            name: bytes | None = None,
        ) -> None: ...

    class ChatRequest(Message):
        messages: containers.RepeatedCompositeFieldContainer[ChatMessage]
        tools: containers.RepeatedScalarFieldContainer[bytes]
        sampling: SamplingParams
        add_special_tokens: bool
        cache_salt: bytes
        priority: int
        truncate_prompt_tokens: int
        chat_template_kwargs: bytes
        add_generation_prompt: bool
        continue_final_message: bool
        parse_tool_calls: bool
        split_reasoning: bool

        def __init__(
            self,
            *,
            messages: Iterable[ChatMessage | Mapping[str, object]] | None = None,
            tools: Iterable[bytes] | None = None,
            sampling: SamplingParams | Mapping[str, object] | None = None,
            add_special_tokens: bool | None = None,
            cache_salt: bytes | None = None,
            priority: int | None = None,
            truncate_prompt_tokens: int | None = None,
            chat_template_kwargs: bytes | None = None,
            add_generation_prompt: bool | None = None,
            continue_final_message: bool | None = None,
            parse_tool_calls: bool | None = None,
            split_reasoning: bool | None = None,
        ) -> None: ...

    class TokenLogprobs(Message):
        token_id: int
        logprob: float
        rank: int
        top_token_ids: containers.RepeatedScalarFieldContainer[int]
        top_logprobs: containers.RepeatedScalarFieldContainer[float]

        def __init__(
            self,
            *,
            token_id: int | None = None,
            logprob: float | None = None,
            rank: int | None = None,
            top_token_ids: Iterable[int] | None = None,
            top_logprobs: Iterable[float] | None = None,
        ) -> None: ...

    class SampleDelta(Message):
        index: int
        token_ids: containers.RepeatedScalarFieldContainer[int]
        text: bytes
        logprobs: containers.RepeatedCompositeFieldContainer[TokenLogprobs]
        finish_reason: int
        stop_token_id: int
        stop_string: bytes
        reasoning: bytes
        tool_calls: containers.RepeatedCompositeFieldContainer[ToolCall]
        routed_experts: bytes

        def __init__(
            self,
            *,
            index: int | None = None,
            token_ids: Iterable[int] | None = None,
            text: bytes | None = None,
            logprobs: Iterable[TokenLogprobs | Mapping[str, object]] | None = None,
            finish_reason: int | str | None = None,
            stop_token_id: int | None = None,
            stop_string: bytes | None = None,
            reasoning: bytes | None = None,
            tool_calls: Iterable[ToolCall | Mapping[str, object]] | None = None,
            routed_experts: bytes | None = None,
        ) -> None: ...

    class Usage(Message):
        prompt_tokens: int
        cached_tokens: int
        completion_tokens: int

        def __init__(
            self,
            *,
            prompt_tokens: int | None = None,
            cached_tokens: int | None = None,
            completion_tokens: int | None = None,
        ) -> None: ...

    class GenerateReply(Message):
        prompt_token_ids: containers.RepeatedScalarFieldContainer[int]
        prompt_logprobs: containers.RepeatedCompositeFieldContainer[TokenLogprobs]
        samples: containers.RepeatedCompositeFieldContainer[SampleDelta]
        usage: Usage
        weight_version: str
        prompt_routed_experts: bytes

        def __init__(
            self,
            *,
            prompt_token_ids: Iterable[int] | None = None,
            prompt_logprobs: Iterable[TokenLogprobs | Mapping[str, object]] | None = None,
            samples: Iterable[SampleDelta | Mapping[str, object]] | None = None,
            usage: Usage | Mapping[str, object] | None = None,
            weight_version: str | None = None,
            prompt_routed_experts: bytes | None = None,
        ) -> None: ...

    class TokenizeRequest(Message):
        text: bytes
        add_special_tokens: bool

        def __init__(
            self,
            *,
            text: bytes | None = None,
            add_special_tokens: bool | None = None,
        ) -> None: ...

    class TokenizeReply(Message):
        token_ids: containers.RepeatedScalarFieldContainer[int]

        def __init__(
            self,
            *,
            token_ids: Iterable[int] | None = None,
        ) -> None: ...

    class DetokenizeRequest(Message):
        token_ids: containers.RepeatedScalarFieldContainer[int]
        skip_special_tokens: bool

        def __init__(
            self,
            *,
            token_ids: Iterable[int] | None = None,
            skip_special_tokens: bool | None = None,
        ) -> None: ...

    class DetokenizeReply(Message):
        text: bytes

        def __init__(
            self,
            *,
            text: bytes | None = None,
        ) -> None: ...

    class StatusRequest(Message):
        def __init__(self) -> None: ...

    class Rank(Message):
        rank: int
        host: str
        pid: int
        device: str
        description: str
        weight_bytes: int
        cache_bytes: int

        def __init__(
            self,
            *,
            rank: int | None = None,
            host: str | None = None,
            pid: int | None = None,
            device: str | None = None,
            description: str | None = None,
            weight_bytes: int | None = None,
            cache_bytes: int | None = None,
        ) -> None: ...

    class StatusReply(Message):
        state: int
        version: str
        model: str
        pid: int
        worker_endpoint: str
        ranks: containers.RepeatedCompositeFieldContainer[Rank]
        dtype: str
        vocab_size: int
        max_model_len: int
        block_size: int
        total_blocks: int
        used_blocks: int
        running: int
        waiting: int
        steps: int
        prompt_tokens: int
        cached_tokens: int
        generated_tokens: int
        preemptions: int
        http_url: str
        lifecycle: Lifecycle
        total_state_records: int
        used_state_records: int
        state_snapshots: int
        expert_layers: int
        experts_per_token: int

        def __init__(
            self,
            *,
            state: int | str | None = None,
            version: str | None = None,
            model: str | None = None,
            pid: int | None = None,
            worker_endpoint: str | None = None,
            ranks: Iterable[Rank | Mapping[str, object]] | None = None,
            dtype: str | None = None,
            vocab_size: int | None = None,
            max_model_len: int | None = None,
            block_size: int | None = None,
            total_blocks: int | None = None,
            used_blocks: int | None = None,
            running: int | None = None,
            waiting: int | None = None,
            steps: int | None = None,
            prompt_tokens: int | None = None,
            cached_tokens: int | None = None,
            generated_tokens: int | None = None,
            preemptions: int | None = None,
            http_url: str | None = None,
            lifecycle: Lifecycle | Mapping[str, object] | None = None,
            total_state_records: int | None = None,
            used_state_records: int | None = None,
            state_snapshots: int | None = None,
            expert_layers: int | None = None,
            experts_per_token: int | None = None,
        ) -> None: ...

    class ShutdownRequest(Message):
        now: bool

        def __init__(
            self,
            *,
            now: bool | None = None,
        ) -> None: ...

    class ShutdownReply(Message):
        def __init__(self) -> None: ...

    class Lifecycle(Message):
        paused: bool
        weights: int
        kv_cache: int
        missing_tensors: int
        weight_version: str
        updates: int
        updating: bool
        has_trainer: bool
        restarting: bool
        restarts: int

        def __init__(
            self,
            *,
            paused: bool | None = None,
            weights: int | str | None = None,
            kv_cache: int | str | None = None,
            missing_tensors: int | None = None,
            weight_version: str | None = None,
            updates: int | None = None,
            updating: bool | None = None,
            has_trainer: bool | None = None,
            restarting: bool | None = None,
            restarts: int | None = None,
        ) -> None: ...

    class RankMemory(Message):
        rank: int
        freed_bytes: int
        remaining_bytes: int
        graphs_captured: int
        addresses: int

        def __init__(
            self,
            *,
            rank: int | None = None,
            freed_bytes: int | None = None,
            remaining_bytes: int | None = None,
            graphs_captured: int | None = None,
            addresses: int | None = None,
        ) -> None: ...

    class TensorDigest(Message):
        name: str
        digest: str

        def __init__(
            self,
            *,
            name: str | None = None,
            digest: str | None = None,
        ) -> None: ...

    class ControlReply(Message):
        lifecycle: Lifecycle
        aborted: int
        ranks: containers.RepeatedCompositeFieldContainer[RankMemory]
        freed_bytes: int
        remaining_bytes: int
        update_id: int
        tensors_written: int
        tensors_kept: int
        tensors: containers.RepeatedCompositeFieldContainer[TensorDigest]
        digest: str

        def __init__(
            self,
            *,
            lifecycle: Lifecycle | Mapping[str, object] | None = None,
            aborted: int | None = None,
            ranks: Iterable[RankMemory | Mapping[str, object]] | None = None,
            freed_bytes: int | None = None,
            remaining_bytes: int | None = None,
            update_id: int | None = None,
            tensors_written: int | None = None,
            tensors_kept: int | None = None,
            tensors: Iterable[TensorDigest | Mapping[str, object]] | None = None,
            digest: str | None = None,
        ) -> None: ...

    class PauseRequest(Message):
        mode: int
        clear_cache: bool

        def __init__(
            self,
            *,
            mode: int | str | None = None,
            clear_cache: bool | None = None,
        ) -> None: ...

    class ResumeRequest(Message):
        def __init__(self) -> None: ...

    class SleepRequest(Message):
        level: int
        mode: int
        keep_weights: bool

        def __init__(
            self,
            *,
            level: int | None = None,
            mode: int | str | None = None,
            keep_weights: bool | None = None,
        ) -> None: ...

    class WakeRequest(Message):
        tags: containers.RepeatedScalarFieldContainer[str]

        def __init__(
            self,
            *,
            tags: Iterable[str] | None = None,
        ) -> None: ...

    class AbortRequest(Message):
        request_ids: containers.RepeatedScalarFieldContainer[bytes]

        def __init__(
            self,
            *,
            request_ids: Iterable[bytes] | None = None,
        ) -> None: ...

    class ResetPrefixCacheRequest(Message):
        reset_running_requests: bool

        def __init__(
            self,
            *,
            reset_running_requests: bool | None = None,
        ) -> None: ...

    class DigestRequest(Message):
        def __init__(self) -> None: ...

    class ReloadRequest(Message):
        folder: str
        weight_version: str
        sticky: bool

        def __init__(
            self,
            *,
            folder: str | None = None,
            weight_version: str | None = None,
            sticky: bool | None = None,
        ) -> None: ...

    class TensorInfo(Message):
        name: str
        dtype: str
        shape: containers.RepeatedScalarFieldContainer[int]

        def __init__(
            self,
            *,
            name: str | None = None,
            dtype: str | None = None,
            shape: Iterable[int] | None = None,
        ) -> None: ...

    class BeginUpdateRequest(Message):
        tensors: containers.RepeatedCompositeFieldContainer[TensorInfo]
        detached: bool

        def __init__(
            self,
            *,
            tensors: Iterable[TensorInfo | Mapping[str, object]] | None = None,
            detached: bool | None = None,
        ) -> None: ...

    class Piece(Message):
        name: str
        offset: int
        size: int
        position: int

        def __init__(
            self,
            *,
            name: str | None = None,
            offset: int | None = None,
            size: int | None = None,
            position: int | None = None,
        ) -> None: ...

    class WriteTensorsRequest(Message):
        update_id: int
        pieces: containers.RepeatedCompositeFieldContainer[Piece]
        cuda_ipc_handle: bytes

        def __init__(
            self,
            *,
            update_id: int | None = None,
            pieces: Iterable[Piece | Mapping[str, object]] | None = None,
            cuda_ipc_handle: bytes | None = None,
        ) -> None: ...

    class JoinTrainerRequest(Message):
        rank_offset: int
        world_size: int
        master_address: str
        master_port: int
        nccl_unique_id: bytes
        packing: int
        packed_buffer_bytes: int

        def __init__(
            self,
            *,
            rank_offset: int | None = None,
            world_size: int | None = None,
            master_address: str | None = None,
            master_port: int | None = None,
            nccl_unique_id: bytes | None = None,
            packing: int | str | None = None,
            packed_buffer_bytes: int | None = None,
        ) -> None: ...

    class LeaveTrainerRequest(Message):
        def __init__(self) -> None: ...

    class ReceiveTensorsRequest(Message):
        update_id: int
        tensors: containers.RepeatedCompositeFieldContainer[TensorInfo]
        source: int
        packing: int
        packed_buffer_bytes: int

        def __init__(
            self,
            *,
            update_id: int | None = None,
            tensors: Iterable[TensorInfo | Mapping[str, object]] | None = None,
            source: int | None = None,
            packing: int | str | None = None,
            packed_buffer_bytes: int | None = None,
        ) -> None: ...

    class FinishUpdateRequest(Message):
        update_id: int
        weight_version: str

        def __init__(
            self,
            *,
            update_id: int | None = None,
            weight_version: str | None = None,
        ) -> None: ...

    class NameWeightsRequest(Message):
        weight_version: str

        def __init__(
            self,
            *,
            weight_version: str | None = None,
        ) -> None: ...

    class DiscardWeightsRequest(Message):
        def __init__(self) -> None: ...
